"""The extension built from csrc/python/. Tensors are contiguous and on the CPU; nothing here checks them."""

from collections.abc import Sequence
from typing import NewType, TypeAlias

from torch import Tensor

Kernels = NewType("Kernels", object)
Plan = NewType("Plan", object)
Fields: TypeAlias = tuple[object, ...]
Parts: TypeAlias = Sequence[Tensor]

def use_threads(limit: int, parallel_for: int, count_threads: int, /) -> None: ...
def use_openmp(limit: int, gomp_parallel: int, kmpc_fork_call: int, number: int, count: int, /) -> None: ...
def record_jobs(is_on: bool, /) -> list[tuple[int, int, float, float]]: ...
def choose_kernels(cap: str, /) -> tuple[str, Kernels]: ...
def multiplies_bf16(kernels: Kernels, /) -> bool: ...
def plan_matmul(kernels: Kernels, weight: Fields, x: Fields, bias_type: int, out_type: int, counts: int, /) -> Plan: ...
def matmul(
    plan: Plan,
    rows: int,
    x: Tensor,
    weight: Parts,
    bias: Tensor | None,
    input_scale: Tensor | None,
    group_list: Tensor | None,
    out: Tensor,
    /,
) -> None: ...
def plan_moe(
    kernels: Kernels,
    gate_up: Fields,
    x: Fields,
    down: Fields,
    gated: Fields,
    activation: int,
    bias_type: int,
    out_type: int,
    /,
) -> Plan: ...
def moe(
    plan: Plan,
    gate_up: Parts,
    gate_up_bias: Tensor | None,
    down: Parts,
    down_bias: Tensor | None,
    x: Tensor,
    tokens: int,
    top_k: int,
    ids: Tensor,
    weights: Tensor,
    out: Tensor,
    /,
) -> None: ...
def load_plan(kernels: Kernels, plan: dict[str, object], /) -> Plan: ...
def run_plan(plan: Plan, /, *batch_states_and_tensors: Fields) -> None: ...
def plan_conv(kernels: Kernels, conv: Fields, /) -> Plan: ...
def conv(plan: Plan, /, *call: object) -> None: ...
def quant_gmm(
    kernels: Kernels,
    x: Tensor,
    weight: Tensor,
    rows: int,
    depth: int,
    width: int,
    scale: Tensor,
    token_scale: Tensor | None,
    bias: Tensor | None,
    activation: int,
    out: Tensor,
    out_type: int,
    group_list: Tensor,
    experts: int,
    counts: int,
    /,
) -> None: ...
def quantize(kernels: Kernels, x: Tensor, x_type: int, encoding: Fields, to: Parts, static_scale: bool, /) -> None: ...
def search_ranges(
    kernels: Kernels,
    x: Tensor,
    x_type: int,
    encoding: Fields,
    to: Parts,
    importance: Tensor,
    moves: Tensor,
    round_sizes: tuple[int, ...],
    level_of_bin: Tensor | None,
    /,
) -> None: ...
def read_bit_planes(
    block_bytes: int, count: int, planes: Fields, blocks: Tensor, block_count: int, width: int, stream: Tensor, /
) -> None: ...
def dequantize(
    kernels: Kernels, encoding: Fields, parts: Parts, matrix: int, first: int, count: int, out: Tensor, out_type: int, /
) -> None: ...
def change_layout(encoding: Fields, source: Parts, target: Parts, /) -> None: ...
