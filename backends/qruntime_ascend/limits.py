"""What the vendor's matrix products accept, as reasons for declining."""

from dataclasses import dataclass

import torch

from qruntime.backend import Format, Precision, Problem, Shape

MAX_SIDE = 65535
MAX_EXPERTS = 1024
GROUP_MULTIPLE = 32
INT4_PER_WORD = 8
# The 950's int4 experts have groups of 32, 64, 128 or this. It is also the one size for int8 by int4 on A2 and A3.
MAX_EXPERT_GROUP = 256
_INT4_INNER_MULTIPLE, _INT4_MAX_INNER = 64, 18432

BFLOAT16 = Precision(operands=2.0**-8)


@dataclass(frozen=True)
class Chip:
    """What the generations differ in."""

    has_int4_product: bool
    """Whether the grouped products multiply int8 by int4."""
    fuses_plain_int8: bool
    """Whether the product with SwiGLU takes int8 weights that are not in the NZ format."""


ATLAS_A2 = Chip(has_int4_product=True, fuses_plain_int8=False)  # And A3.
ASCEND_950 = Chip(has_int4_product=False, fuses_plain_int8=True)


def group_size(format: Format, inner: int) -> int:
    """The size of a weight's groups as the vendor counts it: 0 where one scale covers a whole row."""
    return format.group_size if format.group_size and format.group_size < inner else 0


def why_not_sizes(experts: int, columns: int, inner: int) -> str | None:
    if experts > MAX_EXPERTS:
        return f"the grouped product takes at most {MAX_EXPERTS} experts, got {experts}"
    if inner > MAX_SIDE or columns > MAX_SIDE:
        return f"K and N must be at most {MAX_SIDE} after padding, got K={inner} and N={columns}"
    return None


def why_not_weight(format: Format, shape: Shape) -> str | None:
    """Why the vendor's products cannot take a matrix `[N, K]` or a stack `[E, N, K]`."""
    experts, (columns, inner) = shape[0] if len(shape) == 3 else 1, shape[-2:]
    if format.kind not in ("int", "uint") or format.bits not in (4, 8):
        return f"the weight must be int8, uint8, int4 or uint4, got {format.element}"
    group = group_size(format, inner)
    if group % GROUP_MULTIPLE:
        return f"the group size must be a multiple of {GROUP_MULTIPLE}, got {group}"
    if experts > 1 and group:
        if format.bits == 8:
            return f"8-bit experts must have one scale for each row, got {format}"
        inner += -inner % group
    if format.bits == 4:
        columns += -columns % INT4_PER_WORD
    elif experts == 1:
        columns = 1  # Any N will do, since the rows of an 8-bit matrix are taken a slice at a time.
    return why_not_sizes(experts, columns, inner)


def is_integer_pair(format: Format, inner: int, input_format: Format | None) -> bool:
    """Whether the product is int8 by int8 with one scale for each row of both, and so one integer sum along K."""
    if input_format is None or not format.element == input_format.element == "int8":
        return False
    return not group_size(format, inner) and not group_size(input_format, inner)


def fits_int4_product(format: Format, shape: Shape) -> bool:
    """Whether these are experts that the int8 by int4 product takes."""
    inner = shape[-1]
    if format.element != "int4" or len(shape) != 3 or shape[0] < 2 or inner > _INT4_MAX_INNER:
        return False
    if group := group_size(format, inner):
        return bool(group % MAX_EXPERT_GROUP == 0 and inner % MAX_EXPERT_GROUP == 0)
    return bool(inner % _INT4_INNER_MULTIPLE == 0)


def is_int4_pair(format: Format, shape: Shape, input_format: Format | None, chip: Chip) -> bool:
    """Whether the product is int8, with one scale for each row, by int4 that the chip multiplies as it is."""
    if input_format is None or input_format.element != "int8" or group_size(input_format, shape[-1]):
        return False
    return chip.has_int4_product and fits_int4_product(format, shape)


def why_not_weight_only(problem: Problem) -> str | None:
    if (problem.out_dtype if problem.x_is_quantized else problem.x_dtype) == torch.float32:
        return "the weight-only products take 16-bit inputs, got float32; cast the model to bfloat16"
    return why_not_weight(problem.format, problem.shape)
