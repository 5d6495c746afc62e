"""What the models share: checks of operands, the chip, and the storage formats."""

import collections

import torch

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
I8, I32, I64 = torch.int8, torch.int32, torch.int64
DTYPES = {1: I8, 3: I32, 5: F16, 6: F32, 12: torch.qint8, 15: BF16}  # The schemas carry dtypes as numbers.
BIAS_DTYPES = {F16: F16, BF16: F32}
ND, NZ = 2, 29
MAX_SIDE = 65535
JUNK = 77

MODELS = {}
calls = collections.Counter()
chip = "A2"  # Or "950".
release = "26.1"  # Of torch-npu's C++ wrappers. Or "26.0" or "7.3.0".


def is_950():
    return chip == "950"


class RefusedError(RuntimeError):
    pass


def need(condition, what):
    if not condition:
        raise RefusedError(what)


def need_operand(name, tensor, dtypes, *shapes, optional=False):
    if tensor is None:
        return need(optional, f"{name} is required")
    need(tensor.dtype in dtypes, f"{name} cannot be {tensor.dtype}")
    need(tuple(tensor.shape) in shapes, f"{name} cannot have the shape {tuple(tensor.shape)}")
    need(tensor.is_contiguous(), f"{name} must be contiguous")


def model(function):
    """An argument that a model does not name is not modelled, so passing it is a TypeError."""

    def counted(*arguments, **options):
        calls[function.__name__] += 1
        return function(*arguments, **options)

    MODELS[function.__name__] = counted
    return function


def unwritten(shape, dtype):
    return torch.full(shape, torch.nan if dtype.is_floating_point else JUNK, dtype=dtype)


def is_nz(tensor):
    """As on an NPU, the format is a note on the storage, which views share and copies lose."""
    return getattr(tensor.untyped_storage(), "npu_format", ND) == NZ


def is_transposed(matrix):
    """CANN goes by the strides alone, even those of an axis of one."""
    return matrix.stride()[-2:] == (1, matrix.shape[-2]) and matrix.shape[-2:] != (1, 1)


@model
def get_npu_format(tensor):
    return NZ if is_nz(tensor) else ND


@model
def npu_format_cast(tensor, format):
    need(format in (ND, NZ) and tensor.dtype == I8 and not is_950(), "only int8 on A2, in ND or NZ, is modelled")
    need(tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes(), "a view cannot be cast")
    result = tensor.clone()
    result.untyped_storage().npu_format = format
    return result


def weight_values(x, weight, rank):
    """Check a matmul's operands, and unpack int4: 8 two's-complement values to a word, the first lowest."""
    need(x.dim() == 2 and x.is_contiguous() and not is_nz(x), "x must be a contiguous matrix, in ND")
    need(weight.dim() == rank, f"the weight must have {rank} axes")
    need(x.numel() and weight.numel(), "empty tensors are refused")
    need(weight.is_contiguous() or weight.mT.is_contiguous(), "the weight is strided")
    if is_nz(weight):
        rows, columns = (weight.mT if is_transposed(weight) else weight).shape[-2:]
        need(rows % 16 == 0 and columns % 32 == 0, "an NZ weight must be whole tiles")
        need(weight.nbytes == weight.untyped_storage().nbytes(), "an NZ weight cannot be sliced")
    if weight.dtype == I32:
        need(not is_transposed(weight), "words with these strides would be read as packed along K")
        nibbles = (weight.unsqueeze(-1) >> torch.arange(0, 32, 4)).flatten(-2) & 15
        weight = torch.where(nibbles > 7, nibbles - 16, nibbles)
    need(x.shape[1] == weight.shape[-2], "x and the weight disagree on K")
    need(max(weight.shape[-2:]) <= MAX_SIDE, f"K and N must be at most {MAX_SIDE}")
    return weight
