"""Other libraries' checkpoints of each family open and run natively."""

import re

import pytest
import torch
from safetensors.torch import load_file

import qruntime as qr
from tests.checkpoints.foreign.files import relative_error, write
from tests.checkpoints.foreign.test_samples import FLOAT_INPUTS, PUBLISHED, ROUNDED_INPUTS
from tests.checkpoints.helpers import edit_json, formats
from tests.optimize.families import CLOSE, errors, families, language_model, native_calls, tokens

BLOCK = 8
STAYS_FLOAT = re.compile(r"embed|wte|wpe|lm_head|router|[._]gate\.weight|hyper_connection|\.c_\w+\.")


def native_logits(model, ids):
    report = qr.optimize(model)
    assert report.path == "native", report.reason
    with native_calls() as calls:
        logits = model(ids).logits
    assert len(calls) == 1
    return logits


def in_block_fp8(weight):
    """The codes, the scales, and what they stand for."""
    blocks = weight.view(-1, BLOCK, weight.shape[1] // BLOCK, BLOCK)
    scale = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes = (blocks / scale).to(torch.float8_e4m3fn)
    return codes.view(weight.shape), scale[:, 0, :, 0], (codes.float() * scale).view(weight.shape)


@families("qwen4_moe", "nemotron_h", leave=["gpt2"])
def test_block_fp8_under_the_published_names(name, tmp_path):
    """`save_pretrained` writes the names and shapes of the family's own checkpoints, such as experts one by one."""
    model, ids = language_model(name, None), tokens(2, 30)
    model.save_pretrained(tmp_path)
    floats = load_file(tmp_path / "model.safetensors")
    packed = dict(floats)
    for key, weight in packed.copy().items():
        is_matrix = key.endswith(".weight") and weight.dim() == 2 and not any(size % BLOCK for size in weight.shape)
        if is_matrix and not STAYS_FLOAT.search(key):
            packed[key], packed[f"{key}_scale_inv"], floats[key] = in_block_fp8(weight)
    twin = type(model).from_pretrained(write(tmp_path, floats, prefix="", metadata={"format": "pt"}))
    expected = twin(ids).logits
    edit_json(tmp_path / "config.json", quantization_config=dict(quant_method="fp8", weight_block_size=[BLOCK, BLOCK]))
    (tmp_path / "model.safetensors").unlink()
    loaded = qr.load(write(tmp_path, packed, prefix=""))
    assert formats(loaded) and relative_error(loaded(ids).logits, expected) < 1e-4
    assert errors(native_logits(loaded, ids), expected).quantile(0.9) < CLOSE


SAMPLES = [f"checkpoints/{name}" for name in (FLOAT_INPUTS + ROUNDED_INPUTS).split()]
SAMPLES += [pytest.param(f"published/{name}", marks=pytest.mark.full) for name in PUBLISHED.split()]


@pytest.mark.parametrize("name", SAMPLES)
def test_samples(shared_data, name):
    ids = load_file(shared_data / name / "expected.safetensors")["input_ids"]
    model = qr.load(shared_data / name, dtype=torch.float32)
    expected = model(ids).logits
    rounds_inputs = any(weight.input_format for weight in model.parameters() if isinstance(weight, qr.QTensor))
    # An input near a tie may round the other way, by a step of 3 mantissa bits at the most.
    assert errors(native_logits(model, ids), expected).max() < (2**-4 if rounds_inputs else CLOSE)
