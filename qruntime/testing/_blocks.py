"""The contract of the optional op that runs a whole transformer. Its oracle is the reference backend."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from qruntime._dispatch.blocks import (
    Attention,
    FeedForward,
    Norm,
    Projection,
    Residual,
    Step,
    Transformer,
)
from qruntime._dispatch.interface import Backend
from qruntime._dispatch.layouts import relayout
from qruntime._dispatch.registry import get_backend
from qruntime._dispatch.tiles import Tiles
from qruntime._quant.format import Format
from qruntime._quant.packed import Packed
from qruntime.testing._cases import Case
from qruntime.testing._data import Operands

_BATCH, _VOCABULARY, _RANK = 2, 50, 3
# Heads, KV heads and their size. Heads of 24 and 80 are not whole vectors on any processor.
_HEADS = {"llama": (6, 2, 24), "gemma": (2, 1, 64), "gpt2": (3, 3, 16), "gpt-oss": (8, 1, 32), "encoder": (2, 2, 80)}
# One block takes a few hundred fp32 additions in a row, each good to 2**-24, and then amplifies some.
_FP32_ERROR = 2.0**-14


class _Maker(Operands):
    """Two makers of one case make the same block, each in its own backend's layouts."""

    def __init__(self, case: Case, backend: Backend, device: torch.device, rounds: bool = True) -> None:
        super().__init__(case)
        self.backend, self.device, self.rounds = backend, device, rounds
        self.kind, *self.features = (case.block or "llama").split("+")
        self.heads = _HEADS[self.kind]

    def vector(self, *shape: int, around: float = 0.0) -> Tensor:
        return (around + self.normal(*shape) / 4).to(self.device, self.case.dtype)

    def matrix(self, *shape: int) -> Packed | Tensor:
        values = self.weight(*shape)
        if "float" in self.features:
            floats = values.values().to(self.device, self.case.dtype)
            return floats.mT.contiguous().mT if self.kind == "gpt2" and shape[0] != _VOCABULARY else floats
        packed = Packed.from_quantized(values)
        packed = Packed(packed.encoding, packed.shape, tuple(part.to(self.device) for part in packed.parts))
        return relayout(packed, self.backend.layout_for(packed.encoding, packed.shape, self.device))

    def projection(self, *shape: int) -> Projection:
        case, (*stack, outputs, inputs) = self.case, shape
        options: dict[str, Any] = {"bias": self.vector(*stack, outputs) if case.bias else None}
        if case.input_format and self.rounds:
            options["input_format"] = format = Format.parse(case.input_format)
            if case.input_mode == "static":
                options["input_scale"] = torch.tensor([3 / format.code_range[1]], device=self.device)
        if "transforms" in self.features:
            options |= {
                "channel_scale": self.vector(*stack, inputs, around=1),
                "permutation": self.normal(*stack, inputs).argsort().to(self.device),
                "rotation": 32 if outputs == case.k else 64,
                "down": self.vector(*stack, _RANK, inputs) / 2,
                "up": self.vector(*stack, outputs, _RANK) / 2,
            }
        return Projection(self.matrix(*shape), **options)

    def norm(self, size: int) -> Norm:
        is_centered, offset = self.kind in ("gpt2", "encoder"), float(self.kind == "gemma")
        return Norm(
            self.vector(size, around=1 - offset), 1e-5, self.vector(size) if is_centered else None, is_centered, offset
        )

    def residual(self) -> Residual:
        width = self.case.k
        if self.kind == "encoder":
            return Residual(after_sum=self.norm(width), channel_scale=self.vector(width, around=1))
        return Residual(self.norm(width), self.norm(width) if self.kind == "gemma" else None, scale=0.75)

    def attention(self) -> Attention:
        width, (heads, kv_heads, size) = self.case.k, self.heads
        widths = [heads * size, kv_heads * size, kv_heads * size]
        return Attention(
            self.residual(),
            [self.projection(outputs, width) for outputs in ([sum(widths)] if self.kind == "gpt2" else widths)],
            self.projection(width, heads * size),
            *(heads, kv_heads, size, 2 / size**0.5),
            causal=self.kind != "encoder",
            window={"gemma": 70, "gpt-oss": 5}.get(self.kind),
            rotary=None if self.kind in ("gpt2", "encoder") else 0,
            query_norm=self.norm(size) if self.kind == "gemma" else None,
            key_norm=self.norm(size) if self.kind == "gemma" else None,
            clip=1.5 if self.kind == "gpt-oss" else None,
            sinks=self.vector(heads, around=1) if self.kind == "gpt-oss" else None,
        )

    def feed_forward(self) -> FeedForward:
        case = self.case
        stack = (case.experts,) if case.experts else ()
        gating: Any = {"gpt2": "none", "encoder": "none", "gpt-oss": "pairs"}.get(self.kind, "halves")
        widths = [case.n] if gating == "none" else [2 * case.n] if stack or gating == "pairs" else [case.n, case.n]
        return FeedForward(
            self.residual(),
            [self.projection(*stack, outputs, case.k) for outputs in widths],
            self.projection(*stack, case.k, case.n),
            *(case.activation or "silu", gating, 1.25),
            router=Projection(self.vector(*stack, case.k)) if stack else None,
            top_k=min(case.experts, 2),
            renormalizes=self.kind == "gpt-oss",
        )

    def transformer(self) -> Transformer:
        width, is_encoder = self.case.k, self.kind == "encoder"
        return Transformer(
            width,
            [(self.attention(), self.feed_forward())],
            [(self.matrix(_VOCABULARY, width), width**0.5)],
            first_norm=self.norm(width) if is_encoder else None,
            last_norm=None if is_encoder else self.norm(width),
            head=None if is_encoder else self.projection(_VOCABULARY, width),
            head_scale=0.5,
            head_cap=2.0 if self.kind == "gemma" else None,
        )

    def results(self) -> Tensor:
        """Of a padded batch. A causal model takes it in pieces: two prompts, a few tokens, and one."""
        total, (heads, kv_heads, size) = self.case.rows, self.heads
        ids = self.integers(0, _VOCABULARY - 1, _BATCH, total).to(self.device)
        x = (self.normal(_BATCH, total, self.case.k) / 2).to(self.device)
        mask = torch.arange(total) >= torch.tensor([[0], [total // 2]])
        mask[1, total * 3 // 4] = total < 4
        mask, positions = mask.to(self.device), mask.cumsum(1).to(self.device)
        bias = self.normal(heads, total, total).to(self.device) if self.kind == "encoder" else None
        rotaries = [((0.6 ** torch.arange(size // 2 - 2.0)).to(self.device), 1.1)]
        dtype = (self.case.out_dtype or torch.float32) if self.rounds else torch.float32
        tiles = Tiles.empty(_BATCH, kv_heads, size, range(total), dtype, self.device)
        tiles.memory.view(torch.uint8).fill_(255)  # NaN, wherever nothing has been written.

        ends = (
            [total] if self.kind == "encoder" else sorted({total // 3, total - 4, total - 1, total} - set(range(-4, 1)))
        )
        assert self.backend.blocks is not None
        run, found = self.backend.blocks.bind(self.transformer()), []
        for begin, end in zip([0, *ends], ends, strict=False):
            own_ids, own_x, own_positions = (tensor[:, begin:end].contiguous() for tensor in (ids, x, positions))
            kept = end - begin if begin or len(ends) == 1 else end // 2
            step = Step(_BATCH, end - begin, begin, kept, [tiles], own_x, [own_ids], own_positions, rotaries)
            found.append(run(dataclasses.replace(step, mask=mask[:, :end].contiguous(), bias=bias)))
        return torch.cat(found, 1).cpu()


def check_blocks(case: Case, backend: Backend, device: torch.device) -> str | None:
    """Returns the backend's reason if it declines. Each case runs without its roundings, and then with them.

    A value at a rounding's tie may go either way, and the later roundings of that token then differ too. Such a token
    may be off by as much as two sets of roundings. Most are not, unless the kernel rounds otherwise or not at all.
    """
    if backend.blocks is None:
        return "blocks is not offered"
    if reason := backend.blocks.why_not(_Maker(case, backend, device).transformer()):
        return reason
    sides = (backend, device), (get_backend("reference"), torch.device("cpu"))
    (plain, found), (exact, expected) = (
        [_Maker(case, *side, rounds).results() for rounds in (False, True)] for side in sides
    )
    assert (found.shape, found.dtype) == (exact.shape, exact.dtype), f"the result is {found.dtype} {tuple(found.shape)}"
    allowed = _FP32_ERROR * exact.norm(dim=2)
    assert ((plain - exact).norm(dim=2) <= allowed).all(), "without roundings, a token is off by more than fp32's error"
    error, effect = (found - expected).norm(dim=2), (exact - expected).norm(dim=2) + allowed
    assert (error / effect).median() <= 0.5, "inputs or the cache are not rounded as they should be"
    assert error.max() <= 2 * effect.max(), "a token is off by more than its roundings explain"
    return None
