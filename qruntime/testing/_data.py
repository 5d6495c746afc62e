"""Seeded operands for a case, made on the CPU."""

import zlib
from dataclasses import dataclass

import torch
from torch import Tensor

from qruntime._quant.format import Format
from qruntime._quant.packed import Packed
from qruntime._quant.values import Quantized
from qruntime.testing._cases import Case


@dataclass(frozen=True, eq=False, kw_only=True)
class SubScaled(Quantized):
    """Flat scales for the oracle, and the two levels that they come from for the kernel."""

    packed: Packed


class Operands:
    def __init__(self, case: Case) -> None:
        self.case = case
        self.generator = torch.Generator().manual_seed(zlib.crc32(str(case).encode()))

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator)

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return low + (high - low) * torch.rand(shape, generator=self.generator)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        """From low to high, both included."""
        return torch.randint(low, high + 1, shape, generator=self.generator)

    def floats(self, *shape: int) -> Tensor:
        """Rows of differing size, so that a scale taken from the wrong row shows."""
        x = self.normal(*shape) * self.uniform(0.25, 2, *shape[:-1], 1)
        rows = x.view(-1, shape[-1])
        if self.case.hard_values and len(rows) >= 5:
            rows[0] = 0
            rows[1, -1] = torch.nan
            rows[2, 0] = -torch.inf
            if self.case.dtype != torch.float16:
                rows[3] *= 1e25
                rows[4] *= 1e-25
        return x.to(self.case.dtype)

    def inputs(self) -> Tensor:
        return self.floats(self.case.rows, self.case.k)

    def input_scale(self, format: Format, shape: torch.Size) -> Tensor | None:
        """None where the scales come from x. Static ones are small enough that some values are clipped."""
        if self.case.input_mode != "static":
            return None
        return self.uniform(1, 3, *format.scale_shape(shape)) / format.code_range[1]

    def weight(self, *shape: int) -> Quantized:
        """Every code occurs, -128 too, and the values are about `1 / sqrt(K)`."""
        case, format = self.case, Format.parse(self.case.format)
        low, high = format.code_range
        if format.kind == "float8":
            codes = (self.normal(*shape) * high / 3).clamp(low, high)
            # Some are made small enough to be subnormal.
            codes = (codes / 2.0 ** (self.integers(0, 16, *shape) * self.integers(0, 1, *shape))).to(format.code_dtype)
        else:
            codes = self.integers(*((0, 15) if format.table else (int(low), int(high))), *shape).to(format.code_dtype)
        grid, size = format.scale_shape(shape), 3 / (high - low) / shape[-1] ** 0.5
        spread = self.uniform(0.5, 2, *grid)
        if case.scale_dtype == torch.int8:
            return self._sub_scaled(format, codes, size)
        if format.has_global_scale:
            return Quantized(format, codes, (64 * spread).to(format.scale_dtype), global_scale=torch.tensor(size / 64))
        dtype = case.scale_dtype or format.scale_dtype
        scale = (size * spread).to(dtype)
        if format.kind != "uint":
            return Quantized(format, codes, scale)
        if case.zero_point:
            return Quantized(format, codes, scale, zero_point=self.integers(0, int(high), *grid).to(torch.uint8))
        return Quantized(format, codes, scale, (-self.uniform(0.3, 0.7, *grid) * high * scale.float()).to(dtype))

    def _sub_scaled(self, format: Format, codes: Tensor, size: float) -> Quantized:
        least, most = (0, 15) if format.bits == 2 else (-128, 127)
        levels, flat = [], []
        for unit in (size, -size * format.code_range[1] / 2)[: 1 + (format.kind == "uint")]:
            subs = self.integers(least, most, *format.scale_shape(codes.shape)).to(torch.int8)
            supers = (self.uniform(1, 4, *codes.shape[:-1], codes.shape[-1] // 256) * unit / most).half()
            levels.append((subs, supers))
            flat.append(subs * supers.float().repeat_interleave(subs.shape[-1] // supers.shape[-1], -1))
        return SubScaled(format, codes, *flat, packed=Packed.with_sub_scales(format, codes, *levels))

    def bias(self, *shape: int) -> Tensor | None:
        return self.normal(*shape).to(self.case.dtype) if self.case.bias else None

    def gate_up(self) -> tuple[Quantized, Tensor | None]:
        """moe's first stack, and its bias."""
        case = self.case
        return self.weight(case.experts, 2 * case.n, case.k), self.bias(case.experts, 2 * case.n)

    def quant_gmm(self) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
        """x, the weight, its scales, the scales of the tokens and the bias."""
        case = self.case
        x = self.integers(-128, 127, case.rows, case.k).to(torch.int8)
        codes = self.integers(-128, 127, case.experts, case.k, case.n).to(torch.int8)
        scale = self.uniform(0.5, 2, case.experts, case.n) / case.k**0.5
        tokens = self.uniform(0.5, 2, case.rows) if case.input_mode == "dynamic" else None
        bias = self.integers(-50_000, 50_000, case.experts, case.n).int() if case.bias else None
        return x, codes, scale / (64 if case.out_dtype == torch.int8 else 4096), tokens, bias

    def group_sizes(self) -> Tensor:
        """Rows for each expert. With three or more, the second has none."""
        case = self.case
        owners = self.integers(0, case.experts - 1, case.rows - (case.rows + 2) // 3 * (case.routing == "short"))
        if case.routing == "one expert":
            owners.fill_(case.experts - 1)
        if case.experts > 2:
            owners[owners == 1] = 0
        return owners.bincount(minlength=case.experts)

    def routes(self, top_k: int) -> Tensor:
        case = self.case
        if case.routing == "one expert":
            return torch.full((case.rows, top_k), case.experts - 1)
        margin = 2 if case.routing == "short" else 0
        return self.integers(-margin, case.experts - 1 + margin, case.rows, top_k)

    def route_weights(self, top_k: int) -> Tensor:
        return self.uniform(0.1, 1, self.case.rows, top_k).to(self.case.dtype)
