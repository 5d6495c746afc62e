"""Write what release 88ba6d5 added: `python -m tests.release.write FOLDER`. A release's files are never rewritten.

For the next release, change this to write what that one adds. The history of this file has the earlier writers.
"""

import sys
from pathlib import Path

import torch
from torch import nn

import qruntime as qr
from qruntime._model.added_bias import add_bias
from qruntime._model.extras import Extras, set_extras
from qruntime._tensor.qtensor import wrap
from qruntime.testing import Case
from qruntime.testing._data import Operands
from tests.release.models import STACKED, convolutional_network, language_model, version_2_layers
from tests.tensor.transforms import set_transform


def quantized_layers():
    model = version_2_layers()
    report = qr.quantize_model(model.rotated, "w8a8", rotate=True)
    qr.quantize_model(model.table, "iq4-g32")
    qr.quantize_model(model.by_taps, "w8a8")
    qr.quantize_model(model.experts, "w4a8", rotate=True)
    qr.quantize_model(model.static, "w8a8", calibration=[torch.randn(40, 32)], static_inputs=True)
    qr.quantize_model(model.factored, "uint4-g16")
    factors = dict(up=torch.randn(8, 2) / 4, down=torch.randn(2, 32) / 4)
    set_transform(model.factored, permutation=torch.randperm(32), **factors)
    set_extras(model.factored, Extras())
    qr.quantize_model(model.scaled, "int8")
    model.scaled.weight.mul_(torch.rand(32) + 0.5)
    values = Operands(Case("linear", "uint4-g32", scale_dtype=torch.int8)).weight(8, 256)
    model.sub_scales.weight = nn.Parameter(wrap(values.packed, torch.float32), requires_grad=False)
    return model, report


def calls(model):
    arguments = {
        "experts": (torch.randn(5, 32), torch.randint(0, 2, (5, 2)), torch.rand(5, 2)),
        "by_taps": (torch.randn(1, 16, 4, 4),),
        "sub_scales": (torch.randn(5, 256) / 16,),
    }
    arguments = {name: arguments.get(name, (torch.randn(5, 32),)) for name in model}
    return {name: (given, model[name](*given)) for name, given in arguments.items()}


def write_programs(model, expected, folder):
    for name in ("rotated", "by_taps", "experts", "factored"):
        program = torch.export.export(model[name], expected[name][0])
        for form, each in (("", program), ("_decomposed", program.run_decompositions())):
            for node in each.graph.nodes:
                node.meta.pop("stack_trace", None)  # It holds the paths of the machine that wrote it.
            torch.export.save(each, folder / f"{name}{form}.pt2")


def library_models():
    for name in STACKED:
        qr.quantize_model(model := language_model(name), "int8")
        yield name, model
    qr.quantize_model(model := language_model("llama"), "int8")
    layer = model.model.layers[0]
    for owner in (layer.input_layernorm, layer.self_attn.o_proj):
        add_bias(owner, nn.Parameter(torch.randn(32) / 4))
    yield "added_biases", model
    qr.quantize_model(model := language_model("llama"), "w4a16")
    assert qr.optimize(model).path == "native"
    yield "optimized", model
    qr.quantize_model(model := language_model("gpt_neox"), "int8")
    assert qr.optimize(model, compile=True).path == "graph"
    yield "compiled", model


@torch.no_grad()
def write(folder):
    torch.manual_seed(0)
    model, report = quantized_layers()
    expected = {"layers": calls(model), "models": {}, "report": str(report)}
    torch.save(model, folder / "layers.pt")
    torch.save(model.state_dict(), folder / "state_dict.pt")
    qr.save(model, folder / "layers")
    write_programs(model, expected["layers"], folder)
    for name, model in library_models():
        torch.save(model, folder / f"{name}.pt")
        qr.save(model, folder / name)
        expected["models"][name] = (ids := torch.randint(3, 16, (2, 6))), model(ids).logits
    qr.quantize_model(model := convolutional_network(), "w8a8")
    optimization = qr.optimize(model)
    assert optimization.path == "native"
    expected["folded"] = (image := torch.randn(1, 16, 4, 4)), model(image)
    torch.save(model, folder / "folded.pt")
    torch.save((report, optimization), folder / "reports.pt")
    torch.save(expected, folder / "expected.pt")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
