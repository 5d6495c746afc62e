"""Writes to a QTensor, or through any view of one.

The operator runs on a float copy of the whole tensor, with its strides, and so does and refuses just what it would
for floats. What changed there then goes back into the QTensor.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qruntime._ops.convert import move, pack_for_device
from qruntime._quant.joining import Weight
from qruntime._quant.packed import Packed
from qruntime._quant.transform import Transform
from qruntime._tensor.contents import Contents
from qruntime._tensor.float_view import WRAPPERS, cut_off_error, plain_values
from qruntime._tensor.qtensor import Origin, QTensor, origin_of
from qruntime._tensor.updates import is_adapter_merge, with_rounding, with_same_codes, with_scaling
from qruntime._torch_internals import OpOverload, data_dependence, tree_map_only, without_autocast

aten = torch.ops.aten

_SCALING = {aten.mul_.Tensor, aten.mul_.Scalar, aten.div_.Tensor, aten.div_.Scalar, aten.neg_.default}
_ADDING = {aten.add_, aten.sub_, aten.addmm_, aten.addr_, aten.baddbmm_, aten._foreach_add_, aten._foreach_sub_}
_MAYBE_ADDING = {aten.copy_, aten.add, aten.sub, aten.addmm}
# These take operands of any dtype, so they can run in fp32 for a QTensor that stands for 16 bits.
_IN_FP32 = {aten.add_, aten.sub_, aten.copy_, aten.mul_, aten.div_}


def write(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], targets: Sequence[Tensor]) -> Any:
    """`targets` are the QTensors and views that the operator changes.

    No error here is a TypeError: Python would swallow that in `+=`, and quietly compute a float copy instead.
    """
    if torch.Tag.inplace_view in func.tags:
        raise RuntimeError(f"{func} cannot change the shape or the storage of a QTensor in place")
    if cut_off := [target for target in targets if origin_of(target) is None]:
        raise cut_off_error(func, cut_off[0])
    origins = {id(origin.contents): origin for origin in map(origin_of, targets)}
    first, q = targets[0], origin_of(targets[0]).whole()
    is_traced = not all(
        each.contents.has_data or each.contents.packed.device.type == "meta" for each in origins.values()
    )
    is_adopted = func is aten.copy_.default and _can_adopt(first, args[1])
    if is_traced and not (is_adopted and _fits(q._contents, args[1]._contents.packed, args[1]._contents.transform)):
        raise data_dependence(func)  # A compiler then leaves the write out of its graph.
    if is_adopted:
        _adopt(q._contents, args[1]._contents)
        return first
    with without_autocast():
        if func in _SCALING and first.dtype == q.dtype and q._contents.has_data and q.numel():
            factors = torch.empty_strided(q.shape, q.stride(), dtype=torch.float32, device=q.device).fill_(1)
            func(origin_of(first).replay(factors), *tree_map_only(WRAPPERS, plain_values, args[1:]))
            if (weight := with_scaling(q, factors)) is not None:
                _commit(q._contents, weight)
                return first
        return _through_floats(func, args, kwargs, origins, targets)


def _through_floats(
    func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], origins: dict[int, Origin], targets: Sequence[Tensor]
) -> Any:
    """`origins` are those of the targets, by the id of their contents."""
    in_fp32 = func.overloadpacket in _IN_FP32 and all(t.dtype == origin_of(t).dtype != torch.float64 for t in targets)
    copies = {key: origin.values(torch.float32 if in_fp32 else origin.dtype) for key, origin in origins.items()}
    stand_ins: dict[int, tuple[Tensor, Tensor]] = {}

    def stand_in(tensor: Tensor) -> Tensor:
        origin = origin_of(tensor)
        if origin is None or id(origin.contents) not in copies or (in_fp32 and tensor.dtype != origin.dtype):
            return plain_values(tensor, torch.float32 if in_fp32 and isinstance(tensor, QTensor) else None)
        floats = origin.replay(copies[id(origin.contents)])
        stand_ins[id(floats)] = floats, tensor
        return floats

    result = func(*tree_map_only(WRAPPERS, stand_in, args), **tree_map_only(WRAPPERS, stand_in, kwargs))
    if any(floats.shape != tensor.shape for floats, tensor in stand_ins.values()):
        raise RuntimeError(f"{func} cannot resize a QTensor")
    source_dtype = args[1].dtype if func is aten.copy_.default and args[1].is_floating_point() else None
    weights = {key: _updated(origins[key], copy, func.overloadpacket, source_dtype) for key, copy in copies.items()}
    for key, weight in weights.items():
        if weight is not None:
            _commit(origins[key].contents, weight)
    return tree_map_only(Tensor, lambda floats: stand_ins.get(id(floats), (None, floats))[1], result)


def _updated(origin: Origin, written: Tensor, operator: object, source_dtype: torch.dtype | None) -> Weight | None:
    """None if no value changed. A value that was only rounded to 16 bits counts as unchanged."""
    q, old, new = origin.whole(), origin.values(torch.float32), written.float()
    precision = source_dtype or written.dtype
    changed = new != old
    if precision in (torch.float16, torch.bfloat16):
        changed &= new != old.to(precision)
    if changed.is_meta:
        return None
    if old.sum().isnan():
        changed &= ~(new.isnan() & old.isnan())
    if (count := int(changed.count_nonzero())) == 0:
        return None
    is_partial = count < changed.numel()
    new = torch.where(changed, new, old) if is_partial else new
    change = (new - old).masked_fill_(~changed, 0) if is_partial else new - old
    is_merge = is_adapter_merge()
    is_small = operator in _MAYBE_ADDING and 2 * change.norm() < (new.where(changed, 0) if is_partial else new).norm()
    is_update = is_merge or is_small or operator in _ADDING
    weight = with_same_codes(q, old, change, precision, is_merge) if is_update else None
    return weight or with_rounding(q, new, change, changed, is_merge)


def _can_adopt(target: Tensor, source: Tensor) -> bool:
    """Whether the target is a whole tensor, which can take the source's codes as they are."""
    if not (isinstance(target, QTensor) and isinstance(source, QTensor)):
        return False
    is_whole = target._contents is origin_of(target).contents
    is_alike = (source.format, source._arrangement, source.shape) == (target.format, target._arrangement, target.shape)
    return is_whole and is_alike


def _adopt(contents: Contents, source: Contents) -> None:
    device = contents.packed.device
    if source is not contents:
        packed = source.packed if source.packed.device == device else move(source.packed, device)
        _commit(contents, (packed, source.transform.map(lambda tensor: tensor.to(device))))


def _fits(contents: Contents, packed: Packed, transform: Transform) -> bool:
    """Whether the parts and the transform can be copied into the memory that `contents` has."""
    own, new = (
        (t.rotation, [(name, x.shape, x.dtype) for name, x in t.tensors.items()])
        for t in (contents.transform, transform)
    )
    return packed.encoding == contents.packed.encoding and own == new


def _commit(contents: Contents, weight: Weight) -> None:
    """In the same memory if it fits, for the sake of captured graphs and of other processes that share it."""
    old, transform = contents.tensors, weight[1]
    packed = weight[0] if weight[0] is contents.packed else pack_for_device(weight[0])
    with torch.inference_mode(old[0].is_inference()), torch.no_grad():
        if _fits(contents, packed, transform):
            for target, tensor in zip(old, (*packed.parts, *transform.tensors.values()), strict=True):
                target.copy_(tensor)
            torch.autograd.graph.increment_version(old)  # So that a backward pass that saved them raises.
        else:
            contents.hold(packed.clone(), transform.map(lambda t: t.clone(memory_format=torch.contiguous_format)))
    contents.outdate_views()
