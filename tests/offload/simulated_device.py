"""Importing this gives torch a device "sim", for good. It computes on the CPU, but refuses to mix with it."""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
arrived = []
"""The shape of each tensor that has been copied or made there."""


class _Module(_DummyBackendModule):
    def get_rng_state(self, device=None):
        return torch.zeros(1, dtype=torch.uint8)

    def set_rng_state(self, state, device=None):
        pass

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


_setup_privateuseone_for_python_backend("sim", _Module())
DEVICE = torch.device("sim", 0)


class Simulated(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        layout = dict(strides=values.stride(), storage_offset=values.storage_offset())
        with torch.inference_mode(False):
            self = torch.Tensor._make_wrapper_subclass(cls, values.shape, **layout, dtype=values.dtype, device=DEVICE)
        self.held = values
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __repr__(self):
        return f"Simulated({self.held})"

    def tolist(self):
        return self.held.tolist()

    def untyped_storage(self):
        return self.held.untyped_storage()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if any(kind is not cls for kind in types):
            return NotImplemented
        kwargs = kwargs or {}
        if op.overloadpacket is aten.to:  # It arrives whole where autograd is off.
            return op.decompose(*args, **kwargs)
        if (
            op.name() == "qruntime::search_ranges"
        ):  # A device runs it as torch operations, and reads `moves` on the host.
            return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        on_host = [t for t in tree_leaves((args, kwargs)) if type(t) in (torch.Tensor, torch.nn.Parameter) and t.dim()]
        if on_host and op is aten.copy_.default and isinstance(args[0], cls):
            arrived.append(tuple(args[1].shape))
        elif on_host and op not in (aten.copy_.default, aten.index.Tensor):
            raise RuntimeError(f"{op} expected all tensors on one device, but found sim and cpu")
        result = _compute(op, args, kwargs)
        # Such as `squeeze_`, which must change the wrapper's shape too.
        return return_and_correct_aliasing(op, args, kwargs, result) if torch.Tag.inplace_view in op.tags else result


def _compute(op, args, kwargs):
    given = {id(t.held): t for t in tree_leaves((args, kwargs)) if isinstance(t, Simulated)}
    stays = torch.device(kwargs.get("device") or DEVICE).type == "sim"
    if stays and "device" in kwargs:
        kwargs = kwargs | {"device": "cpu"}
    args, kwargs = tree_map(lambda t: t.held if isinstance(t, Simulated) else t, (args, kwargs))
    result = op(*args, **kwargs)
    if op is aten.copy_.default or not stays:
        return given.get(id(result), result)
    return tree_map(lambda t: (given[id(t)] if id(t) in given else Simulated(t)) if torch.is_tensor(t) else t, result)


_library = torch.library.Library("aten", "IMPL")
for _op in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_step):
    _library.impl(_op, lambda *args, op=_op, **kwargs: _compute(op, args, kwargs | {"device": DEVICE}), "PrivateUse1")
_library.impl(aten._copy_from.default, lambda x, to, _=False: (to.held.copy_(x), to)[1], "PrivateUse1")
