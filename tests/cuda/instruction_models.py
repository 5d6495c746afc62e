"""Models of what jit/instructions.py asks of the hardware, for the interpreter, which has no libdevice or assembly."""

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter


def _permute(low, high, choices):
    picked = ((np.where(choice & 4, high, low) >> 8 * (choice & 3)) & 0xFF for choice in choices)
    return sum(byte << 8 * position for position, byte in enumerate(picked))


def _prmt(low, high, selector):
    return _permute(low, high, [selector >> 4 * position for position in range(4)])


def _v_perm_b32(high, low, selector):
    assert not (selector & 0xF8F8F8F8).any(), "choices from 8 on stand for signs and constants"
    return _permute(low, high, [selector >> 8 * position for position in range(4)])


def _widen_two_bytes(codes, mask):
    """One run of the assembly takes two neighbours: as 16 bits from `codes`, and as 32 from `mask`."""
    pairs, masks = (codes[..., ::2] & 0xFF) | (codes[..., 1::2] & 0xFF) << 8, mask[..., ::2] | mask[..., 1::2] << 16
    words = _prmt(pairs, 0, 0x4140) ^ masks
    return np.stack([words, words >> 16], -1).reshape(codes.shape)


_ASSEMBLY = {
    "v_perm_b32 $0, $1, $2, $3": _v_perm_b32,
    "{ .reg .b32 t; cvt.u32.u16 t, $1; prmt.b32 t, t, 0, 0x4140; xor.b32 $0, t, $2; }": _widen_two_bytes,
}
_WAITS = ("wgmma.wait_group", "griddepcontrol.wait")


def _apply(model, operands, dtype):
    values = (interpreter.interpreter_semantic.to_tensor(operand).handle.data for operand in operands)
    result = model(*np.broadcast_arrays(*(value.astype(np.int64) for value in values)))
    handle = interpreter.TensorHandle(result.astype(dtype.name), dtype)
    return tl.tensor(handle, tl.block_type(dtype, list(result.shape)))


def _inline_asm(text, constraints, operands, dtype, is_pure, pack):
    return None if text.startswith(_WAITS) else _apply(_ASSEMBLY[text], operands, dtype)


def install():
    libdevice.byte_perm = lambda *operands: _apply(_prmt, operands, tl.int32)
    tl.inline_asm_elementwise = _inline_asm
