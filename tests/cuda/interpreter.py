"""Repair Triton's interpreter, and make it strict. Written against the internals of triton 3.6 and 3.7.

As shipped it computes on the bit patterns of bf16, rounds wrongly to bf16 and fp8, and checks no address.
"""

import functools
import operator

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from tests.cuda import instruction_models

# The interpreter holds these as unsigned integers.
_AS_BITS = {
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5b16": torch.float8_e5m2fnuz,
}


def _widen(handle):
    dtype = _AS_BITS.get(handle.dtype.scalar.name)
    if dtype is None:
        return handle
    return TensorHandle(torch.from_numpy(np.array(handle.data)).view(dtype).float().numpy(), tl.float32)


def _narrow(data, scalar):
    dtype = _AS_BITS.get(scalar.name)
    if dtype is None:
        return TensorHandle(data.astype(interpreter._get_np_dtype(scalar)), scalar)
    values = torch.from_numpy(np.array(data, dtype=np.float32))
    if dtype.itemsize == 1:  # The GPU's conversion to fp8 saturates.
        values = values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return TensorHandle(values.to(dtype).view(torch.uint8 if dtype.itemsize == 1 else torch.uint16).numpy(), scalar)


def _repair_arithmetic():
    binary, dot = InterpreterBuilder.binary_op, InterpreterBuilder.create_dot

    def binary_op(self, a, b, op):
        if a.dtype.scalar.name not in _AS_BITS:
            return binary(self, a, b, op)
        result = op(_widen(a).data, _widen(b).data)
        return TensorHandle(result, tl.int1) if result.dtype == bool else _narrow(result, a.dtype.scalar)

    def convert(self, handle, to, rounding=None):
        return _narrow(_widen(handle).data, to.scalar)

    def create_dot(self, a, b, sums, *options):
        if a.dtype.scalar == tl.int8:  # numpy's integer matmul is slow, and a step's sums are exact in float64.
            exact = a.data.astype(np.float64) @ b.data.astype(np.float64)
            return TensorHandle(exact.astype(np.int32) + sums.data, tl.int32)
        return dot(self, _widen(a), _widen(b), sums, *options)

    InterpreterBuilder.binary_op, InterpreterBuilder.create_dot = binary_op, create_dot
    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = convert
    InterpreterBuilder.get_bf16 = lambda self, value: _narrow(np.array([value]), tl.bfloat16)
    # The GPU's minimum and maximum drop NaN.
    InterpreterBuilder.create_minnumf = lambda self, a, b: self.binary_op(a, b, np.fmin)
    InterpreterBuilder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)
    np.seterr(all="ignore")


def _allow_what_amd_takes():
    options = interpreter.interpreter_builder.options
    object.__setattr__(options, "arch", "gfx942")  # The one on which `dot` leaves the fnuz types as they are.
    object.__setattr__(options, "allowed_dot_input_precisions", ("ieee", "tf32x3", "bf16x6"))
    to_ir = tl.dtype.to_ir
    tl.dtype.to_ir = lambda self, builder: self if self.name in _AS_BITS else to_ir(self, builder)


def _tensors(arguments):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _tensors(argument)
        elif isinstance(argument, torch.Tensor):
            yield argument


def _check_addresses():
    """Every load and store must stay within one argument: the tensor itself, not merely its storage."""
    spans, to_host = [], GridExecutor._init_args_hst

    def remember(self, arguments, options):
        arguments, options = to_host(self, arguments, options)
        tensors = list(_tensors(arguments))
        assert all(tensor.is_contiguous() for tensor in tensors), "the kernels read contiguous tensors"
        spans[:] = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors]
        return arguments, options

    def checked(method, mask_position):
        def access(self, pointers, *rest):
            used = pointers.data[np.broadcast_to(rest[mask_position].data, pointers.data.shape).astype(bool)]
            if used.size:
                first, last = int(used.min()), int(used.max())
                if not any(start <= first and last < end for start, end in spans):
                    raise IndexError("the kernel touched memory outside its arguments")
            return method(self, pointers, *rest)

        return access

    GridExecutor._init_args_hst = remember
    InterpreterBuilder.create_masked_load = checked(InterpreterBuilder.create_masked_load, 0)
    InterpreterBuilder.create_masked_store = checked(InterpreterBuilder.create_masked_store, 1)


def _patch_language_once():
    """Stock, every call of a helper patches all of `triton.language` again, which takes most of the time."""
    scope = interpreter._LangPatchScope()
    for function in (_widen, tl.standard.cdiv.fn):  # Their modules see `tl` and `tl.core`.
        interpreter._patch_lang(function)
    interpreter._patch_lang = lambda function: scope
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())  # numpy 2.4 refuses int() of shape (1,).
    object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)


def _remember_types():
    """Most of the remaining time goes into building the same few type and shape objects again."""
    known, new_block, new_tensor = {}, tl.block_type.__init__, tl.tensor.__init__

    def block_init(self, element, shape):
        key = (element.name, *map(operator.index, shape))
        if key not in known:
            new_block(self, element, shape)
            known[key] = vars(self)
        vars(self).update(known[key])

    def tensor_init(self, handle, type):
        if type.name not in known:
            new_tensor(self, None, type)
            known[type.name] = dict(vars(self))
        vars(self).update(known[type.name], handle=handle)

    tl.block_type.__init__, tl.tensor.__init__ = block_init, tensor_init
    interpreter._get_np_dtype = functools.partial(_np_dtype, interpreter._get_np_dtype, {})


def _np_dtype(look_up, known, type):
    if type.name not in known:
        known[type.name] = look_up(type)
    return known[type.name]


@functools.cache
def repair():
    _remember_types()
    _repair_arithmetic()
    _check_addresses()
    _patch_language_once()
    _allow_what_amd_takes()
    instruction_models.install()
    # Fills torch.empty with NaN, so that a result that no program wrote cannot pass.
    torch.use_deterministic_algorithms(True)
