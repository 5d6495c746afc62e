"""Encoders, convolutional networks and diffusion models, beside torch's fp32 and ONNX Runtime's int8.

    python -m benchmarks.encoders [CASE ...]

Both get int8 inputs and 8-bit weights, or 7-bit ones on x86 without VNNI, as ONNX Runtime's manual advises. Its
convolutions get static scales. An error is the relative distance from the fp32 output. It needs the bench extra.
"""

import argparse
import copy
import functools
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import onnxruntime
import torch
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.autoencoders.vae import Decoder
from onnxruntime import quantization
from torch import Tensor, nn
from transformers import AutoModel

import qruntime as qr
from benchmarks.kernels.timing import fastest_of, lacks_vnni
from qruntime._cli.common import table


class Case(NamedTuple):
    build: Callable[[], nn.Module]
    make_input: Callable[[], Tensor]
    has_convolutions: bool = False


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)[0]


def pretrained(name: str) -> Callable[[], nn.Module]:
    return lambda: FirstOutput(AutoModel.from_pretrained(name, dtype=torch.float32))


def picture(channels: int = 3, side: int = 224) -> Tensor:
    return nn.functional.interpolate(torch.randn(1, channels, side // 8, side // 8), side, mode="bicubic")


MINILM = pretrained("sentence-transformers/all-MiniLM-L6-v2")
# The last two have random weights, in the shapes of Stable Diffusion's VAE and of DiT-XL.
CASES = {
    "minilm-1x16": Case(MINILM, lambda: torch.randint(1000, 20000, (1, 16))),
    "minilm-8x128": Case(MINILM, lambda: torch.randint(1000, 20000, (8, 128))),
    "vit": Case(pretrained("google/vit-base-patch16-224"), picture),
    "resnet50": Case(pretrained("microsoft/resnet-50"), picture, True),
    "vae": Case(lambda: Decoder(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512)), lambda: picture(4, 16), True),
    "dit-block": Case(
        lambda: BasicTransformerBlock(1152, 16, 72, activation_fn="gelu-approximate", attention_bias=True),
        lambda: torch.randn(1, 1024, 1152),
    ),
}


class Samples(quantization.CalibrationDataReader):
    def __init__(self, case: Case) -> None:
        self.left = [{"x": case.make_input().numpy()} for _ in range(4)]

    def get_next(self) -> dict | None:
        return self.left.pop() if self.left else None


def through_onnxruntime(model: nn.Module, case: Case) -> Callable[[Tensor], Tensor]:
    options = {"per_channel": True, "reduce_range": lacks_vnni()}
    with tempfile.TemporaryDirectory() as folder:
        floats, integers = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        torch.onnx.export(model, (case.make_input(),), floats, dynamo=False, input_names=["x"])
        if case.has_convolutions:
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(floats, integers, Samples(case), activation_type=unsigned, **options)
        else:
            quantization.quantize_dynamic(floats, integers, op_types_to_quantize=["MatMul"], **options)
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(integers, settings)
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


@torch.no_grad()
def measure(case: Case) -> list[str]:
    torch.manual_seed(0)
    floats, x = case.build().eval(), case.make_input()
    ours = copy.deepcopy(floats)
    qr.quantize_model(ours, "w7a8" if lacks_vnni() else "w8a8")
    qr.optimize(ours)
    models = {"ours": ours, "fp32": floats, "peer": through_onnxruntime(floats, case)}
    exact = floats(x)
    errors = [(models[name](x) - exact).norm() / exact.norm() for name in ("ours", "peer")]
    best = fastest_of({name: functools.partial(model, x) for name, model in models.items()})
    speeds = [f"{best[name] / best['ours']:.2f}x" for name in ("fp32", "peer")]
    return [f"{best['ours'] * 1e3:.1f}", *speeds, *(f"{error:.3f}" for error in errors)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    warnings.simplefilter("ignore")
    rows = [(label, *measure(CASES[label])) for label in parser.parse_args().cases or CASES]
    print(table(("case", "ms", "over fp32", "over ONNX Runtime", "error", "its error"), rows))


if __name__ == "__main__":
    main()
