"""Time `linear` and `moe` on an Ascend NPU, eagerly and as GE graphs, beside the vendor's bf16 matmuls.

Each step goes through several distinct weights, so that they do not stay in the chip's cache. The error is the
result's distance from the reference backend's, over its length. The exit status is 1 if a case fails or is far off.
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import qruntime as qr

SCHEMES = {
    "w8a8": ("int8", "int8"),
    "w8a16": ("int8", None),
    "w4a16": ("uint4-g64", None),
    "w4a8": ("uint4-g64", "int8-g64"),
    "int4-a8": ("int4", "int8"),
}
# Roundings to bf16 come to about 1%. A misread layout or a lost offset gives ten times this.
MAX_ERROR = 0.04

Step = Callable[[Tensor], list[Tensor]]


@dataclass(frozen=True)
class Sizes:
    """The defaults are the MLP of an 8B dense model, and the experts of Qwen3-30B-A3B."""

    rows: tuple[int, ...] = (1, 32, 1024)
    matrix: tuple[int, int] = (14336, 4096)
    matrices: int = 16
    experts: int = 128
    top_k: int = 8
    hidden: int = 2048
    intermediate: int = 768
    blocks: int = 2
    repeats: int = 20


@dataclass(frozen=True)
class Result:
    case: str
    mode: str
    microseconds: float
    bfloat16_microseconds: float
    error: float


def _random(device: str, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device) / shape[-1] ** 0.5


def _bfloat16_moe(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    npu, experts = torch.ops.npu, len(gate_up)
    counted = {"expert_tokens_num_type": 1, "expert_tokens_num_flag": True}
    rows, index, counts, _ = npu.npu_moe_init_routing_v2(
        x, ids, expert_num=experts, active_expert_range=[0, experts], **counted
    )
    grouping = {"group_list": counts, "group_list_type": 1, "split_item": 3, "group_type": 0}
    hidden = npu.npu_swiglu(npu.npu_grouped_matmul([rows], [gate_up.mT], **grouping)[0])
    rows = npu.npu_grouped_matmul([hidden], [down.mT], **grouping)[0]
    y: Tensor = npu.npu_moe_finalize_routing(rows, None, None, None, weights, index, None, 2)
    return y


def _each_layer(function: Callable[..., Tensor], layers: list[tuple[Tensor, ...]], *routing: Tensor) -> Step:
    return lambda x: [function(x, *weights, *routing) for weights in layers]


def _cases(device: str, sizes: Sizes) -> Iterator[tuple[str, Tensor, Step, Step]]:
    """A name, the input, our step and the bf16 one."""
    experts, hidden, inner = sizes.experts, sizes.hidden, sizes.intermediate
    for name, ours, baseline, shapes, count in (
        ("linear", qr.linear, F.linear, [sizes.matrix], sizes.matrices),
        ("moe", qr.moe, _bfloat16_moe, [(experts, 2 * inner, hidden), (experts, hidden, inner)], sizes.blocks),
    ):
        layers = [tuple(_random(device, *shape) for shape in shapes) for _ in range(count)]
        for scheme, (format, input_format) in SCHEMES.items():
            torch.npu.config.allow_internal_format = scheme == "w8a8"  # type: ignore[attr-defined]
            quantized = [tuple(qr.quantize(weight, format) for weight in layer) for layer in layers]
            for rows in sizes.rows:
                weights, ids = torch.rand(rows, experts, device=device).topk(sizes.top_k)
                routing = (ids.int(), weights.bfloat16()) if name == "moe" else ()
                x = torch.randn(rows, shapes[0][-1], dtype=torch.bfloat16, device=device)
                step = _each_layer(functools.partial(ours, input_format=input_format), quantized, *routing)
                yield f"{name} {scheme} rows={rows}", x, step, _each_layer(baseline, layers, *routing)


def _microseconds_per_layer(step: Step, x: Tensor, repeats: int) -> float:
    synchronize, times = torch.get_device_module(x.device.type).synchronize, []
    for _ in range(repeats + 2):
        synchronize()
        start = time.perf_counter()
        layers = len(step(x))
        synchronize()
        times.append((time.perf_counter() - start) * 1e6 / layers)
    return statistics.median(times[2:])


def measure(device: str, sizes: Sizes, modes: dict[str, Callable[[Step], Step]]) -> Iterator[Result]:
    """`modes` wrap a step, as a compiler does. A case that raises has its error printed, and NaN for its figures."""
    for case, x, ours, baseline in _cases(device, sizes):
        with qr.use_backend("reference"):
            expected = ours(x)[0].float()
        for mode, wrap in modes.items():
            torch.compiler.reset()
            try:
                step = wrap(ours)
                error = float((step(x)[0].float() - expected).norm() / expected.norm())
                times = [_microseconds_per_layer(timed, x, sizes.repeats) for timed in (step, wrap(baseline))]
            except Exception as failure:
                print(f"{case}, {mode}: {type(failure).__name__}: {failure}", file=sys.stderr)
                error, times = torch.nan, [torch.nan, torch.nan]
            yield Result(case, mode, times[0], times[1], error)


def main() -> None:
    import torch_npu  # noqa: F401  Makes torchair importable.
    import torchair

    as_graph = functools.partial(torch.compile, backend=torchair.get_npu_backend(), fullgraph=True, dynamic=False)
    print(f"{'case':24} {'mode':6} {'us':>9} {'bf16 us':>9} {'speed-up':>9} {'error':>8}")
    all_close = True
    with torch.no_grad(), qr.use_backend("ascend"):
        for result in measure("npu", Sizes(), {"eager": lambda step: step, "graph": as_graph}):
            ours, baseline, is_close = result.microseconds, result.bfloat16_microseconds, result.error < MAX_ERROR
            figures = f"{ours:9.1f} {baseline:9.1f} {baseline / ours:8.2f}x {result.error:8.4f}"
            print(f"{result.case:24} {result.mode:6} {figures}{'' if is_close else '  FAILED'}", flush=True)
            all_close &= is_close
    sys.exit(0 if all_close else 1)


if __name__ == "__main__":
    main()
