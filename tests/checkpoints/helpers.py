import copy
import json

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import qruntime as qr
from qruntime._model.extras import Extras, set_extras
from tests.model.zoo import model_and_inputs
from tests.tensor.transforms import set_transform


class Plain(nn.Module):
    """One of each kind of thing that a checkpoint holds."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 6, 3, groups=2)
        self.up = nn.ConvTranspose1d(6, 4, 3, groups=2)
        self.norm = nn.BatchNorm1d(4)
        self.first = nn.Linear(21, 21)
        self.tied = nn.Linear(21, 21, bias=False)
        self.tied.weight = self.first.weight
        self.experts = qr.nn.Experts(2, 21, 5, bias=True)
        self.last = nn.Linear(21, 7)
        self.eval()

    def forward(self, x):
        x = self.tied(self.first(self.norm(self.up(self.conv(x))))).flatten(0, 1)
        ids = torch.arange(len(x))[:, None] % 2
        return (self.last(self.experts(x, ids, torch.ones_like(ids, dtype=x.dtype))),)


def add_extras(layer):
    rows, columns = layer.weight.shape
    factors = dict(down=torch.randn(2, columns) / 8, up=torch.randn(rows, 2) / 8)
    set_transform(layer, permutation=torch.randperm(columns), **factors)
    set_extras(layer, Extras("int8-tensor", output_scale=torch.tensor(0.02)))


def float_model(name):
    return (Plain(), dict(x=torch.randn(2, 4, 21))) if name == "plain" else model_and_inputs(name)


def quantized_model(name, scheme="w4a8"):
    model, inputs = float_model(name)
    qr.quantize_model(model, scheme, method="round")
    return model, inputs


@torch.no_grad()
def output(model, inputs):
    return model(**inputs)[0]


def formats(model):
    weights = model.named_parameters(remove_duplicate=False)
    return {name: (w.format, w.input_format, w.dtype) for name, w in weights if isinstance(w, qr.QTensor)}


def snapshot(model):
    """The tensors themselves, and copies of their values."""
    return model.state_dict(keep_vars=True), copy.deepcopy(model.state_dict())


def assert_untouched(model, before):
    tensors, values = before
    now = model.state_dict(keep_vars=True)
    assert list(now) == list(tensors)
    assert all(now[name] is tensors[name] and torch.equal(now[name], values[name]) for name in now)


def files(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def rewrite(file, change, **metadata):
    """Let `change` edit the dict of a safetensors file's tensors."""
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    with safe_open(file, "pt") as opened:
        metadata = (opened.metadata() or {}) | metadata
    change(tensors)
    save_file(tensors, file, metadata)


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_record(tensors, name, **changes):
    record = json.loads(bytes(tensors[name].tolist())) | changes
    tensors[name] = torch.tensor(list(json.dumps(record).encode()), dtype=torch.uint8)
