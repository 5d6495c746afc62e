"""The hot paths of `grouped_gemm` and `moe`: one lookup for a plain eager call, as `shortcut.py` has for `linear`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qruntime._api.transformed import rotated_matmul
from qruntime._dispatch.interface import Run
from qruntime._dispatch.registry import thread_choice
from qruntime._dispatch.selection import choose, rotating_kernel
from qruntime._ops.bound_calls import BOUND_CALLS, remember
from qruntime._ops.groups import check_group_list, validated_group_list
from qruntime._ops.matmuls import matmul_problem
from qruntime._ops.moe import moe_problem
from qruntime._ops.registration import PLAIN_TYPES
from qruntime._quant.packed import Packed
from qruntime._tensor.qtensor import QTensor
from qruntime._torch_internals import DisableTorchFunctionSubclass, is_any_autocast_enabled, is_intercepted


def _kernel(
    find: Callable[..., Run | None],
    stacks: tuple[QTensor, ...],
    tensors: tuple[Tensor | None, ...],
    options: tuple[object, ...],
) -> Run | None:
    """`find(rotations, *packed stacks, *tensors, *options)`, remembered. None if the call needs the checked path."""
    if is_intercepted() or is_any_autocast_enabled():
        return None
    key: list[object] = [find, thread_choice.backend, options]
    try:
        for w in stacks:
            if type(w) is not QTensor or w._contents.signature is None or w._arrangement.kind != "plain":
                return None
            key.append(w._contents.signature)
        for t in tensors:
            if t is not None and not (type(t) in PLAIN_TYPES and t.is_contiguous() and not t.is_neg()):
                return None
            key.append(None if t is None else (t.dtype, t.shape, t.is_cpu or t.device, t.layout))
        if torch.is_grad_enabled():
            with DisableTorchFunctionSubclass():
                if any(t is not None and t.requires_grad for t in stacks + tensors):
                    return None
        run = BOUND_CALLS.get(whole_key := tuple(key), NotImplemented)
    except (RuntimeError, TypeError):  # A sparse or nested tensor, or an unhashable option.
        return None
    if run is NotImplemented:
        packs, rotations = [w._contents.packed for w in stacks], [w._contents.transform.rotation for w in stacks]
        is_empty = any(0 in t.shape for t in (*packs, *tensors) if t is not None)
        try:
            run = None if is_empty else find(rotations, *packs, *tensors, *options)
        except (TypeError, ValueError):  # The checked path converts the arguments, or says what is wrong with them.
            return None
        remember(whole_key, run)
    return run


def _find_grouped(
    rotations: list[int],
    w: Packed,
    x: Tensor,
    bias: Tensor | None,
    group_list: Tensor,
    list_type: int,
    input_format: str | None,
    out_dtype: torch.dtype | None,
) -> Run:
    problem = matmul_problem(x, w, bias, input_format, None, x.dtype if out_dtype is None else out_dtype, list_type)
    check_group_list(group_list, list_type, w.shape[0], x.device)
    return rotated_matmul(problem, *rotations)


def try_grouped_gemm(x: Tensor, w: Any, bias: Tensor | None, group_list: Tensor, *options: Any) -> Tensor | None:
    """`options` are the group list's type, the input format and the output dtype."""
    run = None if x is None else _kernel(_find_grouped, (w,), (x, bias, group_list), options)
    if run is None:
        return None
    return run(x, w._contents.packed, bias, None, validated_group_list(group_list, options[0], x.shape[0]))


def _find_moe(
    rotations: list[int], gate_up: Packed, down: Packed, x: Tensor, ids: Tensor, weights: Tensor, *rest: Any
) -> Run | None:
    problem = moe_problem(x, gate_up, down, ids, weights, *rest)
    choice = choose(problem)
    has_one_bias_dtype = all(bias is None or bias.dtype == problem.bias_dtype for bias in rest[:2])
    if not (choice.kernel and choice.problem == problem and has_one_bias_dtype):
        return None
    return rotating_kernel(problem, *rotations) if any(rotations) else choice.run


def try_moe(
    x: Tensor,
    gate_up: Any,
    down: Any,
    ids: Tensor,
    weights: Tensor,
    biases: tuple[Tensor | None, ...],
    *options: object,
) -> Tensor | None:
    """`options` are the activation's name and the input format."""
    if x is None or ids is None or weights is None:
        return None
    run = _kernel(_find_moe, (gate_up, down), (x, ids, weights, *biases), options)
    if run is None:
        return None
    return run(x, gate_up._contents.packed, down._contents.packed, ids.long(), weights.float(), *biases)
