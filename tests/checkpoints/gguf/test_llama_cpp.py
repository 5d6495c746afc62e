"""Against llama.cpp itself, which comes with the bench extra."""

import ctypes

import pytest
import torch

import qruntime as qr
from qruntime._checkpoints.gguf.templates import NAMED_TEMPLATES
from qruntime._frontend import StoredModel
from qruntime._text.templates import render
from tests.checkpoints.gguf.models import (
    OPTIONS,
    PLAIN_NAMES,
    TEXT,
    divergence,
    exported,
    logits,
    tiny,
    tokenizer,
    wide,
)
from tests.checkpoints.gguf.peer import assert_close, llama_cpp, their_logits, their_quantization, their_tokens

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore:.*only the language model")]


@pytest.mark.parametrize("name", OPTIONS)
def test_it_runs_each_family_as_transformers_does(name, tmp_path):
    model = tiny(name)
    assert_close(their_logits(exported(model, tmp_path / "model.gguf", "bytes")), logits(model))


@pytest.mark.parametrize("name", PLAIN_NAMES)
def test_it_runs_each_family_as_we_have_quantized_it(name, tmp_path):
    model = tiny(name, "int4-g32", **wide(name))
    found = their_logits(exported(model, tmp_path / "model.gguf"))
    assert divergence(found, logits(qr.dequantize_model(model))) < 0.005


@pytest.mark.parametrize("scheme", ["w4a16", "w8a8", "int4-g32", "int5-g64", "uint5-g32", "iq4", "mxfp4"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt_oss", "qwen3_5", "glm4_moe_lite"])
def test_it_runs_our_codes(name, scheme, tmp_path):
    model = tiny(name, scheme, **wide(name))
    found = their_logits(exported(model, tmp_path / "model.gguf"))
    assert divergence(found, logits(qr.dequantize_model(model))) < 0.005


def test_it_opens_our_splits(tmp_path):
    model = tiny("llama", "int4-g32")
    exported(model, tmp_path / "split.gguf", "bytes", max_shard_size="30KB")
    first, _, *_ = sorted(tmp_path.glob("split-*"))
    assert torch.equal(their_logits(first), their_logits(exported(model, tmp_path / "whole.gguf")))


@pytest.mark.filterwarnings("ignore:.*are widened")
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, "Q4_K_M") for name in PLAIN_NAMES),
        *(("llama", kind) for kind in ("Q2_K", "Q3_K_M", "Q5_K_M", "Q5_0", "Q4_1", "IQ4_XS", "IQ4_NL", "IQ3_S")),
        ("gpt_oss", "MXFP4_MOE"),
    ],
)
def test_we_run_what_it_has_quantized(name, kind, tmp_path):
    file = their_quantization(exported(tiny(name, **wide(name)), tmp_path / "model.gguf", "bytes"), kind)
    model = qr.load(file)
    assert qr.optimize(model).path == "native"
    assert divergence(logits(model), their_logits(file)) < 0.005


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_it_tokenizes_as_the_model_did_and_as_we_do(kind, tmp_path):
    file = exported(tiny(), tmp_path / "model.gguf", kind)
    for text in (TEXT, f" {TEXT}  ", f"<|user|>{TEXT}</s> fox<think>\n"):
        assert (
            their_tokens(file, text)[0]
            == tokenizer(kind)(text).input_ids
            == StoredModel(file).tokenizer()(text).input_ids
        )


@pytest.mark.parametrize("name", NAMED_TEMPLATES)
@pytest.mark.parametrize("roles", ["user", "system user", "system user assistant user", "user assistant user"])
def test_a_named_template_gives_its_prompt(name, roles):
    messages = [{"role": role, "content": f" text {number}\n"} for number, role in enumerate(roles.split())]
    theirs = (llama_cpp.llama_chat_message * len(messages))(
        *((m["role"].encode(), m["content"].encode()) for m in messages)
    )
    text = ctypes.create_string_buffer(4096)
    length = llama_cpp.llama_chat_apply_template(name.encode(), theirs, len(messages), True, text, len(text))
    assert render(NAMED_TEMPLATES[name], messages, add_generation_prompt=True) == text.raw[:length].decode()


@pytest.mark.parametrize("types", [["full_attention"] * 2, ["sliding_attention"] * 2])
@pytest.mark.parametrize("name", ["gemma3", "gpt_oss"])
def test_it_runs_layers_of_one_kind(name, types, tmp_path):
    model = tiny(name, layer_types=types)
    if (name, types[0]) == ("gpt_oss", "full_attention"):
        with pytest.raises(qr.CheckpointError, match="needs a layer with a sliding window"):
            exported(model, tmp_path / "model.gguf")
        return
    assert_close(their_logits(exported(model, tmp_path / "model.gguf")), logits(model))
