"""Encoders, convolutional networks and diffusion models, beside the int8 of OpenVINO and ONNX Runtime.

    python -m benchmarks.encoders [CASE ...]

All get int8 inputs and 8-bit weights, or 7-bit ones on x86 without VNNI, as the peers' manuals advise. OpenVINO gets
static scales from four inputs, and for convolutions we all do. An error is the relative distance from the fp32 output.
It needs the bench extra, and OpenVINO, which these lines install without its telemetry:

    pip install --no-deps openvino nncf
    pip install rich tabulate scikit-learn networkx pydot ninja
"""

import argparse
import copy
import functools
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import nncf
import onnxruntime
import openvino
import torch
from diffusers import FluxTransformer2DModel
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


class Flux(nn.Module):
    """Two double-stream and two single-stream blocks at half of Flux's width, on a 512 x 512 picture."""

    def __init__(self) -> None:
        super().__init__()
        self.model = FluxTransformer2DModel(num_layers=2, num_single_layers=2, num_attention_heads=12)
        self.given = {
            "encoder_hidden_states": torch.randn(1, 128, 4096),
            "pooled_projections": torch.randn(1, 768),
            "timestep": torch.tensor([0.5]),
            "img_ids": torch.cartesian_prod(torch.zeros(1), torch.arange(32.0), torch.arange(32.0)),
            "txt_ids": torch.zeros(128, 3),
        }

    def forward(self, x: Tensor) -> tuple[Tensor]:
        return self.model(x, **self.given, return_dict=False)


def pretrained(name: str) -> Callable[[], nn.Module]:
    return lambda: AutoModel.from_pretrained(name, dtype=torch.float32)


def picture(channels: int = 3, side: int = 224) -> Tensor:
    return nn.functional.interpolate(torch.randn(1, channels, side // 8, side // 8), side, mode="bicubic")


MINILM = pretrained("sentence-transformers/all-MiniLM-L6-v2")
# The last two have random weights, in the shapes of Stable Diffusion's VAE and of Flux.
CASES = {
    "minilm-1x16": Case(MINILM, lambda: torch.randint(1000, 20000, (1, 16))),
    "minilm-8x128": Case(MINILM, lambda: torch.randint(1000, 20000, (8, 128))),
    "modernbert-1x512": Case(pretrained("answerdotai/ModernBERT-base"), lambda: torch.randint(1000, 20000, (1, 512))),
    "vit": Case(pretrained("google/vit-base-patch16-224"), picture),
    "resnet50": Case(pretrained("microsoft/resnet-50"), picture, True),
    "vae": Case(lambda: Decoder(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512)), lambda: picture(4, 16), True),
    "flux": Case(Flux, lambda: torch.randn(1, 1024, 64)),
}


class Samples(quantization.CalibrationDataReader):
    def __init__(self, samples: list[Tensor]) -> None:
        self.left = [{"x": x.numpy()} for x in samples]

    def get_next(self) -> dict | None:
        return self.left.pop() if self.left else None


def plain_rms_norm(x: Tensor, shape: object, weight: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def through_onnxruntime(floats: Path, samples: list[Tensor], case: Case) -> Callable[[Tensor], Tensor]:
    integers, options = floats.with_name("int8.onnx"), {"per_channel": True, "reduce_range": lacks_vnni()}
    if case.has_convolutions:
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(floats, integers, Samples(samples), activation_type=unsigned, **options)
    else:
        quantization.quantize_dynamic(floats, integers, op_types_to_quantize=["MatMul"], **options)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(integers, settings)
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def through_openvino(floats: Path, samples: list[Tensor], case: Case) -> Callable[[Tensor], Tensor]:
    core, kind = openvino.Core(), None if case.has_convolutions else nncf.ModelType.TRANSFORMER
    data = nncf.Dataset([x.numpy() for x in samples])
    model = nncf.quantize(core.read_model(floats), data, subset_size=len(samples), model_type=kind)
    compiled = core.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": torch.get_num_threads()})
    request = compiled.create_infer_request()
    return lambda x: torch.from_numpy(request.infer(x.numpy())[0])


@torch.no_grad()
def measure(case: Case) -> list[str]:
    torch.manual_seed(0)
    floats, x = case.build().eval(), case.make_input()
    ours, samples = copy.deepcopy(floats), [case.make_input() for _ in range(4)]
    calibrated = {"calibration": samples, "static_inputs": True} if case.has_convolutions else {}
    qr.quantize_model(ours, "w7a8" if lacks_vnni() else "w8a8", **calibrated)
    qr.optimize(ours)
    models = {"ours": FirstOutput(ours).eval(), "fp32": FirstOutput(floats).eval()}
    with tempfile.TemporaryDirectory() as folder:
        exported = Path(folder, "float.onnx")
        with patch("torch.nn.functional.rms_norm", plain_rms_norm):  # This exporter lacks the operator.
            torch.onnx.export(models["fp32"], (x,), exported, dynamo=False, input_names=["x"])
        models["OpenVINO"] = through_openvino(exported, samples, case)
        models["ONNX Runtime"] = through_onnxruntime(exported, samples, case)
    exact = models["fp32"](x)
    errors = [(models[name](x) - exact).norm() / exact.norm() for name in ("ours", "OpenVINO")]
    best = fastest_of({name: functools.partial(model, x) for name, model in models.items()})
    speeds = [f"{best[name] / best['ours']:.2f}x" for name in ("fp32", "ONNX Runtime", "OpenVINO")]
    return [f"{best['ours'] * 1e3:.1f}", *speeds, *(f"{error:.3f}" for error in errors)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    warnings.simplefilter("ignore")
    rows = [(label, *measure(CASES[label])) for label in parser.parse_args().cases or CASES]
    print(table(("case", "ms", "over fp32", "over ONNX Runtime", "over OpenVINO", "error", "its error"), rows))


if __name__ == "__main__":
    main()
