"""The few instructions that Triton has no portable word for."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

WGMMA_RACES = tl.constexpr(tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9))


@triton.jit
def _execute(PTX: tl.constexpr) -> None:
    """Inline assembly must have a result."""
    tl.inline_asm_elementwise(PTX + " mov.b32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def release_operands(S: tl.constexpr) -> None:
    """Follows every dot in a loop whose left operand may be in registers.

    `wgmma` reads those while later instructions run. Before 3.9, Triton lets the next step overwrite them too early.
    """
    if S.wgmma and WGMMA_RACES:
        _execute("wgmma.wait_group.sync.aligned 0;")


@triton.jit
def wait_for_previous_kernel() -> None:
    """From sm_90. A kernel launched with `launch_pdl` may touch no memory before this."""
    _execute("griddepcontrol.wait;")


@triton.jit
def byte_perm(low: tl.tensor, high: tl.tensor, selector: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Byte i of the result is the one of low and high's eight that the low 3 bits of the selector's nibble i name."""
    if C.on_amd:  # Its instruction takes the high word first, and a byte for each choice.
        spread = ((selector & 0x77) | ((selector & 0x7700) << 8)).to(tl.int32)
        spread = (spread | (spread << 4)) & 0x07070707
        picked = tl.inline_asm_elementwise(
            "v_perm_b32 $0, $1, $2, $3", "=v,v,v,v", [high, low, spread], tl.int32, is_pure=True, pack=1
        )
    else:
        picked = libdevice.byte_perm(low, high, selector)
    return picked


@triton.jit
def flip_bytes(codes: tl.tensor, MASK: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """On NVIDIA: each byte, widened with zeros and xored with `MASK`, as a 16-bit float.

    Written plainly, this takes twice the instructions.
    """
    halves = tl.inline_asm_elementwise(
        "{ .reg .b32 t; cvt.u32.u16 t, $1; prmt.b32 t, t, 0, 0x4140; xor.b32 $0, t, $2; }",
        "=r,h,r", [codes, tl.full((), MASK, tl.int16)], tl.int16, is_pure=True, pack=2,
    )  # fmt: skip
    return halves.to(HALF, bitcast=True)
