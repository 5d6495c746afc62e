"""What the host tells the Triton kernels. Dataclasses are compile-time constants; named tuples are run-time values."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor


class _Constant(dict[str, Any]):
    """Triton writes constants as JSON for its compile hooks, so each is also a dict of its fields.

    A named tuple would not do: Triton drops its names.
    """

    def __post_init__(self) -> None:
        self.update(vars(self))


@dataclass(frozen=True)
class Float8(_Constant):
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
class Coding(_Constant):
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
    on_amd: bool


class Weight(NamedTuple):
    """Kernels put this together from a `WeightReader`'s tensors and numbers."""

    codes: Tensor
    scale: Tensor
    extra: Tensor | None
    """The offsets, the zero points or the global scale."""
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
    low_nibbles: int
    """0x0F0F0F0F. As a constant, LLVM would take each word apart to mask its bytes."""


class Routes(NamedTuple):
    """Which expert takes which rows. For moe, row m stands for `slots[m] = token * top_k + choice`."""

    tiles: Tensor
    """int32 `[row tiles, 3]`: see jit/row_tiles.py."""
    slots: Tensor | None = None
    slot_weights: Tensor | None = None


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
class Steps(_Constant):
    """What a matmul does around its dot."""

    scaling: Literal["result", "weights", "sums"]
    """Where scales that vary along K apply: on the weights before the dot, or on each step's sums after it."""
    sums_run: int
    """For "sums": columns that the tensor cores add up between two rescalings."""
    scale_run: int
    """A power of two, such that each aligned run of that many columns has one scale of the weight."""
    x_scale_run: int
    """The same for x."""
    x_group: int
    """Columns of 8-bit x that share a scale; 0 for a whole row."""
    shift_run: int
    """Columns in each of the sums of 8-bit x that the weight's offsets multiply; 0 if there are none."""
    code_unit: float
    """What a product of 1 on the tensor cores stands for, before the scales."""
    int8_in_pairs: bool
    """See `Method`."""
    ragged_k: bool
    one_weight_scale: bool
    """For "sums": whether a tile's rows share their scale. gate_up's gate and up rows then have one each."""
    x_on_the_left: bool
    fp32_dot: Literal["tf32x3", "ieee", "bf16x6"]
    """How the tensor cores take fp32 x."""
    wgmma: bool
    partial: bool
    """Whether K is split, so that the result is one of several that `add_slices` sums."""
    stage: Literal["gate_up", "down"] | None
    """moe's first matmul gathers its rows and gates its result; the second weights and scatters it."""
    activation: str | None


@dataclass(frozen=True)
class Rounding(_Constant):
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
    interleaved: bool
    """Whether to store codes in the order of a 4-bit weight's bytes (see layout.py)."""
    sum_run: int
    """Also store the sum of the rounded values in each run of this many columns; 0 for none."""


@dataclass(frozen=True)
class JoinedSizes(_Constant):
    """N of each matrix of a `joined_matmul`."""

    first: int
    second: int
    third: int = 0


@dataclass(frozen=True)
class Columns(_Constant):
    """Which of an operand's columns a kernel reads: from `start`, `run` of each `stride`. With no run, all."""

    start: int = 0
    run: int = 0
    stride: int = 0


@dataclass(frozen=True)
class Normalizing(_Constant):
    """See `NormOp`. Each `block` here and below is a size rounded up to a power of two."""

    size: int
    block: int
    period: int
    """The length of the weight and of the bias."""
    centered: bool
    epsilon: float
    scale: float
    weight_offset: float


@dataclass(frozen=True)
class RowRecipe(_Constant):
    """See `RowChain`."""

    width: int
    block: int
    """Columns for each program."""
    unroll: int
    x_columns: Columns
    other_columns: Columns
    function: str | None
    scale: float
    first_norm: Normalizing | None
    last_norm: Normalizing | None


@dataclass(frozen=True)
class HeadRecipe(_Constant):
    """What happens to each head of q, k or v before attention."""

    dim: int
    block: int
    columns: Columns = field(default_factory=Columns)
    norm: Normalizing | None = None
    pairs: int = 0
    """Those that RoPE turns."""


@dataclass(frozen=True)
class AttentionShape(_Constant):
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    pitch: int
    """From one head of a position to the next, in the pages."""
    window: int
    """0 for none."""
    page: int
    tile: int
    """Keys at each step of the loop. It divides a page."""
    key_block: int
    """Columns of a key in each dot."""
    value_block: int
    scale: float


@dataclass(frozen=True)
class Routing(_Constant):
    """See `RouteOp`."""

    experts: int
    top_k: int
    groups: int
    top_groups: int
    score: str
    renormalizes: bool
    epsilon: float
    scale: float
    group_block: int
    member_block: int
    top_block: int


@dataclass(frozen=True)
class ConvShape(_Constant):
    """See `CausalConvOp`."""

    width: int
    length: int
    taps: int
    dilation: int
    function: str | None
    block: int


@dataclass(frozen=True)
class RecurrenceShape(_Constant):
    """See `RecurrenceOp`. The norms and functions are those of its inputs, which it applies itself."""

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    key_block: int
    value_block: int
    """Columns of the state for each program."""
    delta: bool
    q_norm: Normalizing | None
    k_norm: Normalizing | None
    dt_function: str | None
    beta_function: str | None
