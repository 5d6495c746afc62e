"""Write the installed release's files: `python -m tests.release.write FOLDER`. A release's own are never rewritten."""

import json
import sys
from pathlib import Path

import diffusers
import torch
import transformers
from torch import nn

import qruntime as qr
from qruntime._model.extras import Extras, set_extras
from tests.release.models import language_model, layers
from tests.release.surface import surface

SCHEMES = {
    "plain": "w4a8",
    "permuted": "uint4-g16",
    "low_rank": "nf4-g16",
    "everything": "w8a8",
    "gpt2": "int3-g16",
    "embedding": "fp8",
    "conv": "nvfp4",
    "experts": "mxfp4",
}


def low_rank(rows, columns):
    return dict(low_rank_up=torch.randn(rows, 2) / 4, low_rank_down=torch.randn(2, columns) / 4)


def quantized_layers(seed):
    torch.manual_seed(seed)
    model = layers()
    for name, layer in model.items():
        if name == "calibrated":
            report = qr.quantize_model(layer, "w8a8", calibration=[torch.randn(40, 32)], static_inputs=True)
        else:
            inputs = "int8-tensor" if name == "everything" else None
            qr.quantize_model(layer, SCHEMES.get(name, "int4"), input_format=inputs, embeddings=True)
        if name.startswith("low_rank"):
            set_extras(layer, Extras(**low_rank(len(layer.weight), layer.weight[0].numel())))
    set_extras(model.permuted, Extras(input_permutation=torch.randperm(32)))
    set_extras(model.gpt2, Extras(input_permutation=torch.randperm(32), **low_rank(8, 32)))
    scales = dict(input_scale=torch.tensor(0.03 + seed / 100), output_scale=torch.tensor(0.03 + seed / 100))
    factors = low_rank(8, 32)
    set_extras(model.everything, Extras("int8-tensor", input_permutation=torch.randperm(32), **scales, **factors))
    return model, report


def arguments_for(name, layer):
    if name == "experts":
        return torch.randn(5, 32), torch.randint(0, 2, (5, 2)), torch.rand(5, 2)
    if name == "embedding":
        return (torch.tensor([5, 0, 3]),)
    return (torch.randn(1, 4, *[4] * len(layer.kernel_size)) if "conv" in name else torch.randn(5, 32),)


def calls(model):
    arguments = {name: arguments_for(name, layer) for name, layer in model.items()}
    return {name: (given, model[name](*given)) for name, given in arguments.items()}


def save_program(program, file):
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the paths of this machine.
    torch.export.save(program, file)


def write_programs(model, folder):
    first, second = nn.Linear(8, 32), nn.Linear(8, 32)
    qr.quantize_model(first, "int8")
    qr.quantize_model(second, "w4a8")
    chain, x = nn.Sequential(model.everything, first, model.permuted, second, model.calibrated), torch.randn(5, 32)
    results = {}
    for name, module, given in (("linear", chain, (x,)), ("experts", model.experts, arguments_for("experts", None))):
        shapes = [{0: torch.export.Dim("rows")}] if name == "linear" else None
        program = torch.export.export(module, given, dynamic_shapes=shapes)
        save_program(program, folder / f"{name}.pt2")
        save_program(program.run_decompositions(), folder / f"{name}_decomposed.pt2")
        results[name] = given, module(*given)
    return results


def write_library_models(folder):
    results = {}
    for name in ("mixtral", "gpt_oss"):
        model = language_model(name)
        qr.quantize_model(model, "uint4-g16")
        for attribute, columns in (("gate_up_proj", 32), ("down_proj", 16)):
            orders = torch.stack([torch.randperm(columns) for _ in range(3)])
            set_extras(model.model.layers[0].mlp.experts, Extras(input_permutation=orders), attribute)
        torch.save(model, folder / f"{name}.pt")
        qr.save(model, folder / name)
        results[name] = (ids := torch.randint(3, 16, (2, 6)),), model(ids)[0]
    model = diffusers.AutoencoderTiny(
        encoder_block_out_channels=[4], decoder_block_out_channels=[4], num_encoder_blocks=[1], num_decoder_blocks=[1]
    ).eval()
    qr.quantize_model(model, "int8")
    torch.save(model, folder / "autoencoder.pt")
    return results | {"autoencoder": ((image := torch.randn(1, 3, 4, 4),), model(image)[0])}


@torch.no_grad()
def write(folder):
    (model, report), (other, _) = quantized_layers(0), quantized_layers(1)
    torch.save(model, folder / "layers.pt")
    qr.save(model, folder / "layers")
    torch.save(other.state_dict(), folder / "state_dict.pt")
    torch.save(report, folder / "report.pt")
    expected = {
        "layers": calls(model),
        "state_dict": calls(other),
        "programs": write_programs(model, folder),
        "models": write_library_models(folder),
        "report": str(report),
        "versions": {library.__name__: str(library.__version__) for library in (torch, transformers, diffusers)},
    }
    torch.save(expected, folder / "expected.pt")
    lines = (f"{json.dumps(name)}: {json.dumps(facts)}" for name, facts in surface().items())
    (folder / "surface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
