"""NZ, the vendor's tiled storage format, which its int8 matmuls read fastest.

The format belongs to a tensor's storage: shape, strides and values stay as they were, and `clone` drops it. So no
layout can promise it, and a kernel that depends on it asks the tensor.
"""

import sys
import warnings

import torch
from torch import Tensor

from qruntime_ascend.host import holds_data

_ND, _NZ = 2, 29  # ND and FRACTAL_NZ.
_TILE_ROWS, _TILE_COLUMNS = 16, 32


def is_whole_tiles(rows: int, columns: int) -> bool:
    """Of an int8 matrix, as it lies in memory."""
    return rows % _TILE_ROWS == 0 and columns % _TILE_COLUMNS == 0


def is_allowed() -> bool:
    """`torch.npu.config.allow_internal_format` has no getter. It is off by default, and on the 950 always."""
    torch_npu = sys.modules.get("torch_npu")
    return torch_npu is not None and torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT") != b"disable"


def to_nz_if_allowed(codes: Tensor) -> Tensor:
    if not (holds_data(codes) and is_allowed()):
        return codes
    # The cast is of a whole storage, of which these codes may be a part.
    tiled: Tensor = torch.ops.npu.npu_format_cast(codes.clone(), _NZ)
    return tiled


def is_nz(codes: Tensor) -> bool:
    """False in a trace, which cannot know."""
    return holds_data(codes) and "torch_npu" in sys.modules and torch.ops.npu.get_npu_format(codes) == _NZ


def to_nd(codes: Tensor) -> Tensor:
    return torch.ops.npu.npu_format_cast(codes, _ND) if is_nz(codes) else codes


def to_nd_with_warning(codes: Tensor) -> Tensor:
    """For the one matmul that refuses NZ: experts with float inputs."""
    if is_nz(codes):
        warnings.warn(
            "these int8 experts are in the NZ format, which only int8 inputs can use, so every call copies them; "
            "set torch.npu.config.allow_internal_format = False while they are moved to the NPU",
            stacklevel=2,
        )
    return to_nd(codes)
