"""Every reader on a whole model, with checkpoints that these tests write."""

import importlib
import json
import pkgutil
import re

import pytest
import torch
from safetensors.torch import load_file

import qruntime as qr
from qruntime._checkpoints import foreign
from tests.checkpoints.foreign.files import relative_error
from tests.checkpoints.foreign.models import FORMATS, write_model
from tests.checkpoints.helpers import edit_json, formats, output, rewrite

INPUTS = dict(input_ids=torch.arange(3, 21).view(2, 9))


def test_no_reader_is_left_out():
    modules = (module.name for module in pkgutil.iter_modules(foreign.__path__))
    readers = [name for name in modules if hasattr(importlib.import_module(f"{foreign.__name__}.{name}"), "read")]
    assert len(readers) >= 15 and all(any(name.startswith(reader) for name in FORMATS) for reader in readers)


@pytest.mark.parametrize("name", FORMATS)
def test_it_stays_packed_gives_the_float_models_logits_and_saves_in_our_format(name, tmp_path):
    twin, model = write_model(name, tmp_path), qr.load(tmp_path)
    assert len(formats(model)) == {"llama": 7, "mixtral": 6, "gpt_oss": 2}[FORMATS[name][0]]
    # LightX2V rounds each layer's inputs to 8 bits.
    assert relative_error(output(model, INPUTS), output(twin, INPUTS)) < (2**-5 if name == "lightx2v" else 1e-5)
    qr.save(model, tmp_path / "ours")
    assert torch.equal(output(qr.load(tmp_path / "ours"), INPUTS), output(model, INPUTS))


@pytest.mark.parametrize("name", ["gptq", "awq", "compressed_tensors_int4", "block_fp8", "sdnq", "modelopt", "mlx"])
def test_a_config_in_capitals_from_windows(name, tmp_path):
    write_model(name, tmp_path)
    expected, file = output(qr.load(tmp_path), INPUTS), tmp_path / "config.json"
    settings = json.dumps(json.loads(file.read_text())["quantization_config"])
    edit_json(file, quantization_config=json.loads(re.sub(r'"[^"]*"', lambda word: word[0].upper(), settings)))
    file.write_text(json.dumps(json.loads(file.read_text()), indent=1), encoding="utf-8-sig", newline="\r\n")
    assert torch.equal(output(qr.load(tmp_path), INPUTS), expected)


@pytest.mark.parametrize("name", FORMATS)
def test_the_right_count_in_the_wrong_shape_is_refused(name, tmp_path):
    write_model(name, tmp_path)
    tensors = {key: tensor.clone() for key, tensor in load_file(tmp_path / "model.safetensors").items()}
    keys = [key for key, t in tensors.items() if re.search(r"down_proj|experts\.0\.w2", key) and t.numel() > 4]
    keys = [key for key in keys if not key.endswith("comfy_quant")]  # Text has no shape.
    assert keys
    for key in (key for key in keys if tensors[key].numel() % 2 == 0):
        damaged = tensors | {key: tensors[key].reshape(2, -1) if len(tensors[key]) != 2 else tensors[key].flatten()}
        rewrite(tmp_path / "model.safetensors", lambda stored, damaged=damaged: stored.update(damaged))
        with pytest.raises(qr.CheckpointError):
            qr.load(tmp_path)
