"""What the vendor's matrix matmuls accept, as reasons for declining."""

import re
from dataclasses import dataclass, replace

import torch

from qruntime.backend import Format, Precision, Problem, Shape

MAX_SIDE = 65535
MAX_EXPERTS = 1024
GROUP_MULTIPLE = 32
INT4_PER_WORD = 8
# The 950's int4 experts have groups of 32, 64, 128 or this. It is also the one size for int8 by int4 on A2 and A3.
MAX_EXPERT_GROUP = 256
_INT4_INNER_MULTIPLE, _INT4_MAX_INNER = 64, 18432

HALF_DTYPES = (torch.bfloat16, torch.float16)
BFLOAT16 = Precision(operands=2.0**-8)


@dataclass(frozen=True)
class Chip:
    """What the generations differ in."""

    has_int4_matmul: bool
    """Whether int8 by int4 runs on the grouped matmuls. The 950's rules for that differ, and are not followed yet."""
    fuses_plain_int8: bool
    """Whether the matmul with SwiGLU takes int8 weights that are not in the NZ format."""
    fuses_int4: bool = False
    """Whether that matmul takes int4 weights."""
    needs_dequant_dtype: bool = False
    """Whether it must be told that it works in fp32. Older schemas default to 0, which the 950 reads as uint8."""


ATLAS_A2 = Chip(has_int4_matmul=True, fuses_plain_int8=False, fuses_int4=True)  # And A3.
ASCEND_950 = Chip(has_int4_matmul=False, fuses_plain_int8=True, needs_dequant_dtype=True)
# The first torch-npu of release 26.1 for each torch that has older ones, as (major, minor, post).
_RELEASE_26_1 = ((2, 9, 6), (2, 10, 4))


def for_release(chip: Chip, version: str) -> Chip:
    """Before 26.1, torch-npu's wrapper of the matmul with SwiGLU misreads int4 weights."""
    found = re.match(r"(\d+)\.(\d+)[.\d]*(?:post(\d+))?", version)
    own = tuple(int(number or 0) for number in found.groups()) if found else ()
    is_older = any(own[:2] == first[:2] and own < first for first in _RELEASE_26_1)
    return replace(chip, fuses_int4=False) if is_older else chip


def held_bits(format: Format) -> int:
    """The vendor has int4 and int8, which hold the codes of narrower integers exactly."""
    return 4 if format.bits <= 4 else 8


def is_held_as(format: Format, bits: int) -> bool:
    """Whether its codes are signed integers of that width on the NPU, with no offset."""
    return format.kind == "int" and held_bits(format) == bits


def group_size(format: Format, inner: int) -> int:
    """The size of a weight's groups as the vendor counts it: 0 where one scale covers a whole row."""
    return format.group_size if format.group_size and format.group_size < inner else 0


def why_not_sizes(experts: int, columns: int, inner: int) -> str | None:
    if experts > MAX_EXPERTS:
        return f"the grouped matmul takes at most {MAX_EXPERTS} experts, got {experts}"
    if inner > MAX_SIDE or columns > MAX_SIDE:
        return f"K and N must be at most {MAX_SIDE} after padding, got K={inner} and N={columns}"
    return None


def why_not_weight(format: Format, shape: Shape) -> str | None:
    """Why the vendor's matmuls cannot take a matrix `[N, K]` or a stack `[E, N, K]`."""
    experts, (columns, inner) = shape[0] if len(shape) == 3 else 1, shape[-2:]
    if format.kind not in ("int", "uint"):
        return f"the weight must have integer codes, got {format.element}"
    group = group_size(format, inner)
    if group % GROUP_MULTIPLE:
        return f"the group size must be a multiple of {GROUP_MULTIPLE}, got {group}"
    if experts > 1 and group:
        if held_bits(format) == 8:
            return f"experts of 5 to 8 bits must have one scale for each row, got {format}"
        inner += -inner % group
    if held_bits(format) == 4:
        columns += -columns % INT4_PER_WORD
    elif experts == 1:
        columns = 1  # Any N will do, since the rows of an 8-bit matrix are taken a slice at a time.
    return why_not_sizes(experts, columns, inner)


def is_integer_pair(format: Format, inner: int, input_format: Format | None) -> bool:
    """Whether the matmul is int8 by int8 with one scale for each row of both, and so one integer sum along K."""
    if input_format is None or input_format.element != "int8" or not is_held_as(format, 8):
        return False
    return not group_size(format, inner) and not group_size(input_format, inner)


def fits_int4_matmul(format: Format, shape: Shape) -> bool:
    """Whether these are experts that the int8 by int4 matmul takes."""
    inner = shape[-1]
    if not is_held_as(format, 4) or len(shape) != 3 or shape[0] < 2 or inner > _INT4_MAX_INNER:
        return False
    if group := group_size(format, inner):
        return bool(group % MAX_EXPERT_GROUP == 0 and inner % MAX_EXPERT_GROUP == 0)
    return bool(inner % _INT4_INNER_MULTIPLE == 0)


def is_int4_pair(format: Format, shape: Shape, input_format: Format | None, chip: Chip) -> bool:
    """Whether the matmul is int8, with one scale for each row, by int4 that the chip multiplies as it is."""
    if input_format is None or input_format.element != "int8" or group_size(input_format, shape[-1]):
        return False
    return chip.has_int4_matmul and fits_int4_matmul(format, shape)


def why_not_weight_only(problem: Problem) -> str | None:
    if (problem.out_dtype if problem.x_is_quantized else problem.x_dtype) == torch.float32:
        return "the weight-only matmuls take 16-bit inputs, got float32; cast the model to bfloat16"
    return why_not_weight(problem.format, problem.shape)
