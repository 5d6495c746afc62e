"""Damage a checkpoint in seeded ways. It is refused with CheckpointError, or it loads as a model that runs.

Nothing can tell damaged values from real ones. But damage must not spread to other tensors, and a kernel must compute
with a damaged weight what the reference does.
"""

import copy
import json
import random
import shutil
import warnings

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import qruntime as qr
from qruntime._model.extras import Extras, set_extras
from tests.checkpoints.foreign.models import FORMATS, write_model
from tests.checkpoints.foreign.variants import VARIANTS
from tests.checkpoints.helpers import rewrite
from tests.tensor.transforms import set_transform

VALUES = [None, True, -1, 0, 1, 3, 7, 2**31, 2**64, 0.5, float("nan"), "", "junk", "a\0(", "int4", "conv", "F32"]
VALUES += [[], [0], [None], [2**40, 2**40], [[1]], {}, {"a": None}]
DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.float16, torch.float64]
DTYPES += [torch.float8_e4m3fn]


def damaged_json(value, draw):
    """Replace one node, or delete it. A header's metadata holds JSON in strings."""
    if isinstance(value, str) and value.startswith('{"'):
        return json.dumps(damaged_json(json.loads(value), draw))
    if not (value and isinstance(value, dict | list)) or draw.random() < 0.05:
        return draw.choice(VALUES)
    key = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value = copy.copy(value)
    if draw.random() < 0.15:
        del value[key]
    else:
        value[key] = damaged_json(value[key], draw)
    return value


def damage_bytes(file, draw):
    data = bytearray(file.read_bytes())
    at = draw.randrange(8 + int.from_bytes(data[:8], "little"))
    data[at] = draw.randrange(256)
    file.write_bytes(data[: draw.choice([len(data), len(data), at, len(data) - 1])])


def damage_header(file, draw):
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.dumps(damaged_json(json.loads(data[8:end]), draw)).encode()
    file.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])


def damage_metadata(file, draw):
    with safe_open(file, "pt") as stream:
        metadata = stream.metadata() or {}
    rewrite(file, lambda tensors: None, **{key: str(damaged_json(text, draw)) for key, text in metadata.items()})


def damaged_tensor(tensor, draw):
    raw = tensor.flatten().view(torch.uint8)
    if tensor.dtype == torch.uint8 and bytes(raw[:2].tolist()) == b'{"' and draw.random() < 0.8:
        record = damaged_json(json.loads(bytes(raw.tolist())), draw)
        return torch.tensor(list(json.dumps(record).encode()), dtype=torch.uint8)
    row = torch.atleast_1d(tensor)
    noise = torch.tensor(list(draw.randbytes(len(raw))), dtype=torch.uint8).view(tensor.dtype).view(tensor.shape)
    reshaped = [row.flatten(), row[None], row[:-1], row[..., :1], row[:0], row[..., :0], row[0], row.transpose(0, -1)]
    return draw.choice([*reshaped, noise, noise, *(tensor.float().to(draw.choice(DTYPES)) for _ in range(3))])


def damage_tensor(file, draw):
    """The file stays valid safetensors."""
    with safe_open(file, "pt") as stream:
        metadata, tensors = stream.metadata(), {name: stream.get_tensor(name).clone() for name in stream.keys()}  # noqa: SIM118
    name = draw.choice(sorted(tensors))
    tensor = tensors.pop(name)
    if draw.random() < 0.9:
        tensors[name + draw.choice([""] * 9 + [".scale"])] = damaged_tensor(tensor, draw).contiguous()
    save_file(tensors, file, metadata)


def damage_settings(file, draw):
    """The quantization settings, wherever the writer keeps them, or the index of the shards."""
    side = draw.choice(sorted(file.parent.glob("*.json")))
    values = json.loads(side.read_text())
    if side.name != "config.json":
        values = damaged_json(values, draw)
    else:
        values["quantization_config"] = damaged_json(values.get("quantization_config"), draw)
    side.write_text(json.dumps(values))


def fuzz(source, folder, rounds, load, run, check=lambda model, folder: None):
    run(load(source))
    surprises, refusals = [], 0
    for seed in range(rounds):
        draw = random.Random(f"{source.name} {seed}")
        folder.mkdir(exist_ok=True)
        files = [shutil.copyfile(file, folder / file.name) for file in sorted(source.iterdir())]
        damage = draw.choice(
            [damage_bytes, damage_header, damage_metadata, *[damage_tensor] * 4, *[damage_settings] * 3]
        )
        damage(draw.choice([file for file in files if file.match("model*.safetensors")]), draw)
        try:
            with warnings.catch_warnings(action="ignore"), torch.no_grad():
                run(model := load(folder))
                check(model, folder)
        except qr.CheckpointError:
            refusals += 1
        except Exception as error:
            surprises.append(f"seed {seed}, {damage.__name__}: {type(error).__name__}: {error!s:.200}")
    assert not surprises, "\n".join(surprises)
    assert refusals > rounds / 4


def stored_tensors(folder):
    tensors = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
    return {name: (t.dtype, t.shape, bytes(t.flatten().view(torch.uint8).tolist())) for name, t in tensors.items()}


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.linear = nn.ConvTranspose1d(4, 4, 1, groups=2), nn.Linear(32, 32)
        self.experts = qr.nn.Experts(2, 32, 16)

    def forward(self):
        x = self.linear(self.conv(torch.ones(4, 32)))
        return self.experts(x, torch.ones(4, 1, dtype=torch.int64), torch.ones(4, 1))


@pytest.mark.parametrize("rounds", [100, pytest.param(2000, marks=pytest.mark.full)])
@pytest.mark.parametrize(("format", "shard_size"), [("uint3-g16", "1GB"), ("nvfp4", 1000)])
def test_our_format(tmp_path, format, shard_size, rounds):
    model = Layers()
    qr.quantize_model(model, format, input_format="int8-tensor", method="round")
    low_rank = {"down": torch.ones(2, 32), "up": torch.ones(32, 2)}
    scales = {"input_scale": torch.tensor(0.1), "output_scale": torch.tensor(0.1)}
    set_transform(model.linear, permutation=torch.randperm(32), **low_rank)
    set_extras(model.linear, Extras("int8-tensor", **scales))
    qr.save(model, tmp_path / format, max_shard_size=shard_size)
    clean, checked = stored_tensors(tmp_path / format), []

    def load(path):
        return qr.load_into(Layers(), path)

    def check(loaded, folder):
        damaged = {name for name, _ in clean.items() ^ stored_tensors(folder).items()}
        for name, weight in loaded.named_parameters():
            if not any(each.startswith(name) for each in damaged):
                assert torch.equal(weight, model.get_parameter(name)), f"the damage has spread to {name}"
        assert damaged or torch.equal(loaded(), model())
        checked.append(bool(damaged))

    fuzz(tmp_path / format, tmp_path / "damaged", rounds, load, Layers.forward, check)
    assert set(checked) == {False, True}


@pytest.mark.parametrize("rounds", [15, pytest.param(300, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", FORMATS)
def test_other_libraries_formats(tmp_path, name, rounds):
    write_model(name, source := tmp_path / name)
    (source / "generation_config.json").unlink()
    fuzz(source, tmp_path / "damaged", rounds, qr.load, lambda model: model(torch.arange(3).unsqueeze(0)))


@pytest.mark.parametrize("rounds", [40, pytest.param(600, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", VARIANTS)
def test_each_packing_of_one_layer(tmp_path, name, rounds):
    """With no other tensors to hit, all the damage reaches the code that unpacks."""
    (source := tmp_path / name).mkdir()
    stored = VARIANTS[name]()
    stored.files.setdefault("config.json", {"quantization_config": stored.config})
    shape, x = stored.weight.shape, torch.ones(2, stored.weight.shape[1])

    def load(path):
        return qr.load_into(nn.ModuleDict({"proj": nn.Linear(shape[1], shape[0], bias=False)}), path)

    def check(model, folder):
        with qr.use_backend("reference"):
            expected, size = model.proj(x), (model.proj.weight + 0).abs().sum(1)
        # The two differ in the order of their fp32 sums. Rows that overflow may do so in different ways.
        is_close = (model.proj(x) - expected).abs() <= 2**-10 * size + 1e-30
        assert (is_close | ~(size < 1e30) | ~expected.isfinite()).all()

    fuzz(stored.write(source), tmp_path / "damaged", rounds, load, lambda model: model.proj(x), check)
