"""Against llama.cpp itself, which comes with the bench extra."""

import contextlib
import ctypes

import numpy as np
import pytest
import torch

import qruntime as qr
from qruntime._checkpoints.gguf.templates import NAMED_TEMPLATES
from qruntime._frontend import StoredModel
from qruntime._text.templates import render
from tests.checkpoints.gguf.models import IDS, OPTIONS, TEXT, WIDE, divergence, exported, logits, tiny, tokenizer

llama_cpp = pytest.importorskip("llama_cpp")
pytestmark = pytest.mark.full
SILENCE = llama_cpp.llama_log_callback(lambda level, text, user: None)
llama_cpp.llama_log_set(SILENCE, None)


@contextlib.contextmanager
def opened(file):
    model = llama_cpp.llama_model_load_from_file(bytes(file), llama_cpp.llama_model_default_params())
    assert model, f"llama.cpp cannot load {file}"
    try:
        yield model
    finally:
        llama_cpp.llama_model_free(model)


def their_logits(file, ids=IDS):
    settings, count = llama_cpp.llama_context_default_params(), ids.shape[1]
    settings.n_ctx, settings.n_threads, settings.n_threads_batch, settings.flash_attn_type = count, 1, 1, 0
    with opened(file) as model:
        context, batch = llama_cpp.llama_init_from_model(model, settings), llama_cpp.llama_batch_init(count, 0, 1)
        batch.n_tokens = count
        for at, token in enumerate(ids[0].tolist()):
            batch.token[at], batch.pos[at], batch.logits[at] = token, at, True
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, 0
        assert llama_cpp.llama_decode(context, batch) == 0
        width = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        found = torch.tensor(np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (count, width)))
        llama_cpp.llama_batch_free(batch)
        llama_cpp.llama_free(context)
    return found


def their_tokens(file, text):
    with opened(file) as model:
        tokens, data = (ctypes.c_int32 * 1024)(), text.encode()
        vocabulary = llama_cpp.llama_model_get_vocab(model)
        return tokens[: llama_cpp.llama_tokenize(vocabulary, data, len(data), tokens, 1024, True, True)]


def their_quantization(file, kind):
    settings, result = llama_cpp.llama_model_quantize_default_params(), file.with_name(f"{kind}.gguf")
    settings.ftype, settings.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}"), 1
    assert llama_cpp.llama_model_quantize(bytes(file), bytes(result), ctypes.byref(settings)) == 0
    return result


@pytest.mark.parametrize("name", OPTIONS)
def test_it_runs_each_family_as_transformers_does(name, tmp_path):
    model = tiny(name)
    found, expected = their_logits(exported(model, tmp_path / "model.gguf", "bytes")), logits(model)
    assert (found - expected).norm() < 2**-8 * expected.norm()  # Its cache and its GELU have fp16's 11 bits.


@pytest.mark.parametrize("scheme", ["w4a16", "w8a8", "int4-g32", "int5-g64", "uint5-g32", "iq4", "mxfp4"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt_oss"])
def test_it_runs_our_codes(name, scheme, tmp_path):
    model = tiny(name, scheme, **WIDE)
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
        *((name, "Q4_K_M") for name in OPTIONS if "-" not in name),
        *(("llama", kind) for kind in ("Q2_K", "Q3_K_M", "Q5_K_M", "Q5_0", "Q4_1", "IQ4_XS", "IQ4_NL", "IQ3_S")),
        ("gpt_oss", "MXFP4_MOE"),
    ],
)
def test_we_run_what_it_has_quantized(name, kind, tmp_path):
    options = WIDE | ({"qwen3_moe": {"moe_intermediate_size": 256}, "olmoe": {"num_key_value_heads": 16}}.get(name, {}))
    file = their_quantization(exported(tiny(name, **options), tmp_path / "model.gguf", "bytes"), kind)
    model = qr.load(file)
    assert qr.optimize(model).path == "native"
    assert divergence(logits(model), their_logits(file)) < 0.005


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_it_tokenizes_as_the_model_did_and_as_we_do(kind, tmp_path):
    file = exported(tiny(), tmp_path / "model.gguf", kind)
    for text in (TEXT, f" {TEXT}  ", f"<|user|>{TEXT}</s> fox<think>\n"):
        assert (
            their_tokens(file, text) == tokenizer(kind)(text).input_ids == StoredModel(file).tokenizer()(text).input_ids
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
    found, expected = their_logits(exported(model, tmp_path / "model.gguf")), logits(model)
    assert (found - expected).norm() < 2**-8 * expected.norm()
