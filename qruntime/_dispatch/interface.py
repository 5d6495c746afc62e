"""What a backend is made of. `qruntime.backend` exports all of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import torch

from qruntime._dispatch.convolution import Convolution
from qruntime._quant.format import Format
from qruntime._quant.packed import CANONICAL, Encoding, Packed, PartSpec, Shape

API_VERSION = 1

Op = Literal["quantize", "dequantize", "linear", "grouped_gemm", "moe", "quant_gmm", "conv", "program"]
Run = Callable[..., Any]


@dataclass(frozen=True)
class Problem:
    """Everything about a call that is known ahead of it. The number of input rows is not: kernels take any."""

    op: Op
    device: torch.device
    encoding: Encoding
    """The weight's (gate_up's for moe), in the layout that the kernel's backend chose. For quantize, the result's."""
    shape: Shape
    """The weight's: `[N, K]` or `[E, N, K]`, and `[E, K, N]` for quant_gmm. Any rank for quantize and dequantize."""
    x_dtype: torch.dtype
    """fp32, fp16 or bf16; or the code dtype of `input_format` when x arrives quantized."""
    out_dtype: torch.dtype
    input_format: Format | None = None
    """int8 or an fp8 type, by channel (token), tensor or group. The core deals with any other."""
    static_scale: bool = False
    """Whether the call brings x's scales. Always so when x arrives quantized."""
    bias_dtype: torch.dtype | None = None
    group_list_type: int = 0
    activation: str | None = None
    """A key of `ACTIVATIONS`: moe's gate, or what quant_gmm applies last."""
    down_encoding: Encoding | None = None
    down_shape: Shape | None = None
    convolution: Convolution | None = None
    rotation: int = 0
    """The size of the blocks in which x is rotated before it is rounded. Only a kernel that `rotates` is shown one."""
    down_rotation: int = 0

    @property
    def format(self) -> Format:
        return self.encoding.format

    @property
    def x_is_quantized(self) -> bool:
        return self.x_dtype.itemsize == 1


@dataclass(frozen=True)
class Precision:
    """The relative size of one rounding in a kernel's arithmetic. The contract suite derives its bounds from it."""

    operands: float = 2.0**-24
    """In scales, offsets, dequantized weights, rounded inputs and moe's intermediate values."""
    sums: float = 2.0**-24
    """In each addition along K."""
    sum_length: int | None = None
    """How many terms are added at the precision `sums` before they move into an fp32 sum. None: all of them."""
    scale_ulps: int = 0
    """How many fp32 steps a scale that the kernel computes for int8 or fp8 may be from `absmax / largest code`."""
    tie_width: float = 0.0
    """How near to a tie `x / scale` must be, as a share of the step between two such codes, to round to either."""


class Kernel(ABC):
    """One implementation of one op.

    The function that `bind` returns is called with checked, contiguous tensors on `problem.device`, none of them
    empty except in quantize and dequantize, and returns new memory:

    | op           | arguments                                                        | result                |
    |--------------|------------------------------------------------------------------|-----------------------|
    | quantize     | x, scale                                                         | Packed, canonical     |
    | dequantize   | w                                                                | `problem.shape`       |
    | linear       | x [M, K], w, bias [N], input_scale                               | [M, N]                |
    | grouped_gemm | x [M, K], w, bias [E, N], input_scale, group_list [E]            | [M, N]                |
    | moe          | x [T, H], gate_up, down, ids [T, k], weights [T, k],             | [T, H]                |
    |              | gate_up_bias [E, 2I], down_bias [E, H]                           |                       |
    | quant_gmm    | x [M, K], weight [E, K, N], scale [E, N], per_token_scale [M],   | [M, N]                |
    |              | bias [E, N], group_list [E]                                      |                       |
    | conv         | x [B, C, *size], w, bias [N], a `Finish`                         | [B, N, *output size]  |

    conv is optional: without it, the device's float convolution runs. Its x may also lie with its channels last.

    `w`, `gate_up` and `down` are `Packed`. Biases, `per_token_scale` and static scales may be None.
    quantize's `scale` has the encoding's dtype and full shape; `input_scale` is fp32 of
    `input_format.scale_shape((M, K))`. `group_list` and `ids` are int64; `weights` and quant_gmm's scales are fp32.
    A `group_list` has been validated only on the CPU: elsewhere, clamp it as `group_ends` does.
    moe applies `input_format` to the inputs of both of its matmuls.
    """

    name: str
    op: Op
    ignores_shapes = False
    """True for a linear kernel that reads only its arguments' memory. It may then be given x as `[..., K]`, must
    return `[..., N]`, and may see a plain weight's scales in any shape. That saves three views on a small call."""
    rotates = False
    """True for a kernel that applies `Problem.rotation` itself. For any other, the core rotates x in plain torch."""
    takes_zero_points = False
    """True for a conv kernel that, given `Problem.static_scale`, takes two more arguments: one fp32 scale, and one zero
    point. x is rounded to `(code - zero_point) * scale` with int8 codes. For any other, the core does it in torch."""

    @abstractmethod
    def why_not(self, problem: Problem) -> str | None:
        """A reason that the user can act on, or None to take the problem."""

    @abstractmethod
    def bind(self, problem: Problem) -> Run:
        """Decide everything that the problem settles, once, and return the function for the hot path."""

    def offers(self, problem: Problem) -> bool:
        """False for problems that are outside this kernel's job, which then run elsewhere with no warning."""
        return True

    def precision(self, problem: Problem) -> Precision:
        return Precision()

    def variant(self, problem: Problem, rows: int) -> Hashable:
        """Equal for row counts (for moe, tokens times k) that run the same code. Only `Backend.can_wait` needs it."""
        return rows > 16


class Layout(ABC):
    """A backend's own arrangement of a weight. It replaces the canonical parts, and unpacks to them bit for bit."""

    name: str
    """Unique among all backends. Exported programs carry it, so change it when the arrangement changes."""

    @abstractmethod
    def accepts(self, encoding: Encoding, shape: Shape, device: torch.device) -> bool:
        """Whether to hold this matrix `[N, K]` or stack `[E, N, K]`. Empty tensors and other ranks stay canonical."""

    def is_optional(self, encoding: Encoding) -> bool:
        """Whether the backend's kernels also take such a weight in the canonical layout, as a plain tensor comes."""
        return False

    @abstractmethod
    def part_specs(self, encoding: Encoding, shape: Shape) -> Sequence[PartSpec]:
        """The shape and dtype of each part, up to 8. Ops refuse parts that differ. Sizes may be symbolic."""

    @abstractmethod
    def pack(self, canonical: Packed) -> Sequence[torch.Tensor]:
        """This layout's parts."""

    @abstractmethod
    def unpack(self, packed: Packed) -> Sequence[torch.Tensor]:
        """The canonical parts."""

    def unpack_selected(self, packed: Packed, index: torch.Tensor) -> Sequence[torch.Tensor] | None:
        """The canonical parts of some rows of a matrix, or some matrices of a stack: embeddings and `stack[e]`.

        `index` is int64 `[n]`, not empty, and on the CPU within range. Each selected item has scales of its own.
        None, the default, has the core unpack the whole tensor to get at them.
        """
        return None


@dataclass(frozen=True, eq=False)
class Backend:
    """Kernels for one type of device. For each op, the first kernel that takes a problem runs it."""

    name: str
    _: KW_ONLY
    api_version: int
    """The `API_VERSION` that the backend was written for, as a literal number."""
    device_type: str | None
    """Such as "cuda". None makes it a fallback for every device."""
    kernels: Sequence[Kernel]
    layouts: Sequence[Layout] = ()
    priority: int = 0
    """The highest is asked first. The built-in backends have 0."""
    half_inputs: bool = False
    """Whether inputs that the core rounds through a format should come back in 16 bits, where the call has them."""
    note: str = ""
    """One line for `qruntime doctor`."""
    advice: str = ""
    """What `doctor` tells this machine's users to choose."""
    executor: Any = None
    """What runs a whole model for `optimize`. Its interface is private, so only the built-in backends have one."""
    compile_options: Mapping[str, Any] = field(default_factory=dict)
    """Keywords for `torch.compile`, when `optimize` compiles a step on this device. Use "options", and not "mode"."""
    sub_scales: bool = False
    """Whether it takes encodings that `has_sub_scales`. If not, they are widened to fp32 on reaching its device."""
    can_wait: Callable[[torch.device], bool] | None = None
    """Giving this has each variant of each kernel tried once beside the reference, which takes over if they differ.
    It says whether the host may wait for the device now, which it may not while a graph is being captured."""

    def takes(self, encoding: Encoding) -> bool:
        return self.sub_scales or not encoding.has_sub_scales

    def layout_for(self, encoding: Encoding, shape: Shape, device: torch.device) -> str:
        if len(shape) in (2, 3) and all(size != 0 for size in shape) and self.takes(encoding):
            for layout in self.layouts:
                if layout.accepts(encoding, shape, device):
                    return layout.name
        return CANONICAL


@dataclass(frozen=True)
class Unavailable:
    """What a plugin answers where its backend cannot run."""

    name: str
    reason: str
    _: KW_ONLY
    device_type: str | None = None
    """Tensors on such a device get a FallbackWarning with the reason."""
    note: str = ""
