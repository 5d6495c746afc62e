"""What the host tells the Triton kernels. Dataclasses are compile-time constants; named tuples are run-time values."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor


@dataclass(frozen=True)
class Float8:
    mantissa_bits: int
    bias: int
    unsigned_zero: bool
    """The fnuz types, whose only NaN is 0x80."""
    in_hardware: bool

    @staticmethod
    def of(element: str, in_hardware: bool) -> "Float8":
        unsigned_zero = element.endswith("fnuz")
        mantissa_bits, bias = (3, 7) if "e4m3" in element else (2, 15)
        return Float8(mantissa_bits, bias + unsigned_zero, unsigned_zero, in_hardware)


@dataclass(frozen=True)
class Coding:
    """How to read a weight."""

    kind: Literal["int", "uint", "float8", "e2m1", "table"]
    bits: int
    largest: float
    """The greatest size of a code's value."""
    float8: Float8 | None
    """The type of fp8 codes, or of e4m3 scales."""
    table: tuple[int, ...]
    """For each byte of a table's values from the lowest, four int32 that hold that byte of all 16."""
    group: int
    """Columns that share a scale; 0 for a whole row."""
    rows_per_scale: int
    scale_type: Literal["fp32", "half", "e8m0", "e4m3"]
    shift: Literal["offset", "zero_point"] | None
    has_global_scale: bool


class Weight(NamedTuple):
    codes: Tensor
    scale: Tensor
    shift: Tensor | None
    global_scale: Tensor | None
    N: int
    K: int
    code_expert_stride: int
    code_row_stride: int
    code_column_stride: int
    scale_expert_stride: int
    scale_row_stride: int
    scale_group_stride: int
    global_scale_stride: int
    base_pair: int
    """The bits of 128 in bf16 or 1024 in fp16, twice. As a constant it would cost an instruction for every pair."""


class Routes(NamedTuple):
    """Which expert takes which rows. For moe, row m stands for `slots[m] = token * top_k + choice`."""

    group_list: Tensor
    experts: int
    slots: Tensor | None = None
    slot_weights: Tensor | None = None
    top_k: int = 1


@dataclass(frozen=True)
class Tile:
    """A program multiplies `m` rows of x by `n` rows of the weight, `k` columns at a step."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    waves: int = 0
    """K is split until each multiprocessor has about this many programs. 0 never splits."""


@dataclass(frozen=True)
class Steps:
    """What a product does around its dot."""

    scaling: Literal["result", "weights", "sums"]
    """Where scales that vary along K apply: on the weights before the dot, or on each step's sums after it."""
    scale_run: int
    """For "weights": a power of two, such that each aligned run of that many columns has one scale."""
    x_group: int
    """Columns of 8-bit x that share a scale; 0 for a whole row."""
    ragged_k: bool
    expert_block: int
    """A power of two above the number of experts; 0 for a plain matrix."""
    counts: bool
    """Whether the group list holds counts and not running totals."""
    stage: Literal["gate_up", "down"] | None
    """moe's first product gathers its rows and gates its result; the second weights and scatters it."""
    activation: str | None


@dataclass(frozen=True)
class Rounding:
    """How `quantize` works through its segments: the runs of a row that share a scale."""

    float8: Float8 | None
    """None for int8."""
    largest: float
    source: Literal["segment", "given", "maxima"]
    """The scale comes from the segment's own values, from the caller, or from `absmax`'s partial results."""
    one_scale: bool
    segments: int
    """For each program."""
    block: int
    """Columns at a step."""
    single_step: bool
    ragged: bool
    """Whether a row's last segment is shorter."""
