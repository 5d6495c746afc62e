"""A complete qruntime backend: `linear` for int8 weights, computed by NumPy. It is here to be copied, not for speed."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

import qruntime.backend as api

INT8 = api.Format.parse("int8")
MAX_INT32_TERMS = (2**31 - 1) // (127 * 128)


class Transposed(api.Layout):
    """Codes as `[K, N]` and scales as `[N]`. A QTensor holds these in place of its canonical parts."""

    name = "numpy-transposed-1"

    def accepts(self, encoding: api.Encoding, shape: api.Shape, device: torch.device) -> bool:
        return device.type == "cpu" and encoding.format == INT8 and len(shape) == 2

    def part_specs(self, encoding: api.Encoding, shape: api.Shape) -> Sequence[api.PartSpec]:
        n, k = shape
        return [((k, n), torch.int8), ((n,), encoding.scale_dtype)]

    def pack(self, canonical: api.Packed) -> Sequence[Tensor]:
        codes, scale = canonical.parts
        return [codes.T.contiguous(), scale.squeeze(1)]

    def unpack(self, packed: api.Packed) -> Sequence[Tensor]:
        codes, scale = packed.parts
        return [codes.T.contiguous(), scale.unsqueeze(1)]


def matmul(x: Tensor, codes: Tensor, sum_dtype: type) -> Tensor:
    """`x [M, K] @ codes [K, N]`, as fp32."""
    return torch.from_numpy(np.einsum("mk,kn->mn", x.numpy(force=True), codes.numpy(), dtype=sum_dtype)).float()


def epilogue(sums: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    y = sums * scale.float()
    return (y if bias is None else y + bias.float()).to(dtype).contiguous()


class FloatInputs(api.Kernel):
    """For an input format that no kernel takes, qruntime rounds x through it and then calls this kernel."""

    name, op = "float_inputs", "linear"

    def why_not(self, problem: api.Problem) -> str | None:
        if problem.encoding.layout != Transposed.name:
            return f"the weight must be int8 with a scale per row, got {problem.format}"
        if problem.input_format is not None:
            return "the input must be float"
        return None

    def bind(self, problem: api.Problem) -> api.Run:
        def run(x: Tensor, w: api.Packed, bias: Tensor | None, input_scale: None) -> Tensor:
            codes, scale = w.parts
            return epilogue(matmul(x.float(), codes, np.float32), scale, bias, problem.out_dtype)

        return run


class Int8Inputs(api.Kernel):
    """Quantizes each token to int8, and adds the products exactly in int32."""

    name, op = "int8_inputs", "linear"

    def offers(self, problem: api.Problem) -> bool:
        return problem.input_format is not None

    def why_not(self, problem: api.Problem) -> str | None:
        if problem.encoding.layout != Transposed.name:
            return f"the weight must be int8 with a scale per row, got {problem.format}"
        if problem.input_format != INT8 or problem.static_scale:
            return "the input must be int8 with a dynamic scale per token"
        if problem.shape[1] > MAX_INT32_TERMS:
            return f"K must be at most {MAX_INT32_TERMS}, got {problem.shape[1]}"
        return None

    def bind(self, problem: api.Problem) -> api.Run:
        def run(x: Tensor, w: api.Packed, bias: Tensor | None, input_scale: None) -> Tensor:
            codes, scale = w.parts
            x_scale = x.float().abs().amax(1, keepdim=True) / 127
            x_codes = api.nearest_codes(x.float() / x_scale, INT8)  # A row of zeros gives NaN here, whose code is 0.
            return epilogue(matmul(x_codes, codes, np.int32) * x_scale, scale, bias, problem.out_dtype)

        return run


@api.hookimpl
def qruntime_backend() -> api.Backend:
    return api.Backend(
        "numpy",
        api_version=1,
        device_type="cpu",
        kernels=[Int8Inputs(), FloatInputs()],
        layouts=[Transposed()],
        priority=10,  # Above the built-in CPU backend, which still runs whatever this one declines.
        note="an example: int8 matmuls in NumPy",
    )
