"""List the operators that a call would launch on an NPU, and tell which of them A2 and A3 leave to their AI CPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from qruntime._torch_internals import is_composite
from qruntime.backend import IMPLEMENTATIONS
from tests.ascend.vendor_models.rules import is_nz

_BYTES, _INTEGERS = (torch.int8, torch.uint8), (torch.int8, torch.uint8, torch.int32, torch.int64)
# From the tables in ops-math's `op_api` folders: the dtypes of a first operand that the AI Core lacks. None: all.
_ON_THE_AI_CPU = {
    **dict.fromkeys(("cummax", "searchsorted", "rshift", "bitwise_right_shift"), None),
    **dict.fromkeys(("and", "or", "xor", "bitwise_and", "bitwise_or", "bitwise_xor"), _BYTES),
    "cumsum": (*_BYTES, torch.int64),
    "floor_divide": (torch.int64,),
    "sort": _INTEGERS,
}
_LAUNCH_NOTHING = ("get_npu_format", "empty", "new_empty", "_unsafe_view", "scalar_tensor")
_TAKE_TILES = ("clone", "copy")


class Operators(TorchDispatchMode):
    """Views are left out. `slow` also has whatever waits for the device, and torch's own operators on NZ tensors."""

    def __init__(self):
        super().__init__()
        self.names, self.slow = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # A QTensor's own handler comes back here with plain tensors.
        if func in IMPLEMENTATIONS:
            with self:
                return IMPLEMENTATIONS[func](*args, **(kwargs or {}))
        name, tensors = func.overloadpacket.__name__, [t for t in tree_leaves(args) if isinstance(t, torch.Tensor)]
        if is_composite(func):
            with self:
                return func.decompose(*args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        if not (func.is_view or name in _LAUNCH_NOTHING):
            self.names.append(name := name.strip("_"))
            dtypes = _ON_THE_AI_CPU.get(name, ())
            dtype = (result if name == "cumsum" else tensors[0]).dtype if dtypes else None
            reads_tiles = func.namespace == "aten" and name not in _TAKE_TILES and any(map(is_nz, tensors))
            if dtypes is None or dtype in dtypes or reads_tiles or name == "local_scalar_dense":
                self.slow.append(name)
        return result
