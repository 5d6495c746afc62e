"""From a fine-tuned model to a GGUF file in one step."""

import copy
import json
from pathlib import Path

import peft
import pytest
import torch

import qruntime as qr
from qruntime._cli.main import main
from tests.checkpoints.gguf.models import VOCABULARY, divergence, exported, logits, tiny, tokenizer


def fine_tuned(model, layers=("q_proj", "down_proj"), **options):
    """With the logits from before, which the adapter changes a lot."""
    before = logits(model)
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=list(layers), **options)).eval()
    for name, parameter in tuned.named_parameters():
        if "lora_B" in name or "modules_to_save" in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return tuned, before


def assert_keeps_the_adapter(path, expected, before, share):
    """With float inputs, since the question is what the file's weights hold."""
    assert divergence(logits(qr.dequantize_model(qr.load(path))), expected) < share * divergence(before, expected)


@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["lm_head"], "use_dora": True}, {"layers": ["lm_head"]}])
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_a_float_model_is_written_with_its_adapter_and_stays_as_it_is(options, tmp_path):
    tuned, before = fine_tuned(tiny("llama"), **options)
    expected, state = logits(tuned), copy.deepcopy(tuned.state_dict())
    assert_keeps_the_adapter(exported(tuned, tmp_path / "float.gguf"), expected, before, 0.001)
    assert_keeps_the_adapter(exported(tuned, tmp_path / "8.gguf", scheme="w8a16"), expected, before, 0.01)
    torch.testing.assert_close(tuned.state_dict(), state, atol=0, rtol=0)
    assert torch.equal(logits(tuned), expected)


@pytest.mark.parametrize("is_merged", [False, True])
def test_a_quantized_model_gets_8_bits_where_its_adapter_is(is_merged, tmp_path):
    tuned, before = fine_tuned(tiny("llama", "w4a16"))
    expected, model = logits(tuned), tuned.merge_and_unload() if is_merged else tuned
    with pytest.warns(UserWarning, match="q_proj.* are written with 8 bits"):
        file = exported(model, tmp_path / "model.gguf")
    assert_keeps_the_adapter(file, expected, before, 0.01)
    assert qr.load(file).model.layers[0].mlp.up_proj.weight.format.bits == 4
    assert exported(model, tmp_path / "auto.gguf", scheme="auto").stat().st_size < file.stat().st_size
    torch.testing.assert_close(logits(model), expected, atol=1e-3, rtol=0)


def test_compressed_tensors_gets_no_wrapped_layers(tmp_path):
    tuned, _ = fine_tuned(tiny("llama", "w8a16"))
    for model in (tuned, tuned.get_base_model()):
        with pytest.raises(qr.CheckpointError, match="pass a scheme"):
            qr.save(model, tmp_path / "out", format="compressed-tensors")
    tuned.save_pretrained(tmp_path / "adapter")
    with pytest.raises(qr.CheckpointError, match=r"only an adapter.* qruntime quantize"):
        qr.load(tmp_path / "adapter")


@pytest.fixture
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny("mistral").save_pretrained("base")
    tokenizer().save_pretrained("base")


@pytest.mark.parametrize("added_tokens", [0, 32])
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_the_command_takes_an_adapters_folder(added_tokens, folders, capsys):
    model = qr.load("base")
    model.resize_token_embeddings(VOCABULARY + added_tokens, mean_resizing=False)
    tuned, before = fine_tuned(model)
    tuned.save_pretrained("adapter", save_embedding_layers=bool(added_tokens))
    assert main(["quantize", "adapter", "--scheme", "w8a16", "-o", "tuned.gguf", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["bytes_written"] == Path("tuned.gguf").stat().st_size
    assert_keeps_the_adapter("tuned.gguf", logits(tuned), before, 0.01)
    assert qr.load_tokenizer("tuned.gguf").encode("the fox") == tokenizer().encode("the fox")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("adapter --base deeper -o a.gguf", "does not fit"),
        ("adapter --base wider -o a.gguf", "does not fit"),
        ("adapter -o adapter", "adapter's own folder"),
        ("pickled -o a.gguf", "only from safetensors"),
    ],
)
def test_the_command_refuses(command, cause, folders, capsys):
    tuned, _ = fine_tuned(qr.load("base"))
    tuned.save_pretrained("adapter")
    tuned.save_pretrained("pickled", safe_serialization=False)
    tiny("mistral", num_hidden_layers=3).save_pretrained("deeper")
    tiny("mistral", hidden_size=128).save_pretrained("wider")
    assert main(["quantize", *command.split()]) != 0
    assert cause in capsys.readouterr().err


def test_an_adapter_that_is_tied_to_the_embeddings_is_merged(tmp_path):
    model = tiny("llama", tie_word_embeddings=True)
    tuned, before = fine_tuned(model, ["embed_tokens", "lm_head"], ensure_weight_tying=True)
    assert_keeps_the_adapter(exported(tuned, tmp_path / "model.gguf"), logits(tuned), before, 0.001)


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
def test_an_adapter_on_a_quantized_head_is_saved(tmp_path):
    tuned, _ = fine_tuned(tiny("llama", "w8a16"), ["lm_head"])
    tuned.save_pretrained(tmp_path / "peft")
    model = tiny("llama", "w8a16")
    model.load_adapter(str(tmp_path / "peft"))
    model.save_pretrained(tmp_path / "transformers")
    loaded = peft.PeftModel.from_pretrained(tiny("llama", "w8a16"), tmp_path / "transformers")
    torch.testing.assert_close(logits(loaded), logits(tuned))
