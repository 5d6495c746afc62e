"""`quant_gmm`: MindSpeed's int8 grouped product on every device, and the op `npu_quant_gmm` with its schema."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qruntime._dispatch.interface import Problem
from qruntime._dispatch.registry import installed_backends
from qruntime._dispatch.selection import choose
from qruntime._ops.checks import check_device, check_dtype, check_inner_size, check_is_tensor, check_operand, check_rank
from qruntime._ops.groups import check_group_list, validated_group_list
from qruntime._ops.registration import IMPLEMENTATIONS, LIBRARY, dense, dense_or_none, kernel_op
from qruntime._quant.format import Format
from qruntime._quant.packed import Encoding

_ACT_TYPES = {0: None, 1: "relu", 2: "gelu_tanh", 4: "quick_gelu", 5: "silu"}
_INT8 = Format("int8")


def quant_gmm_problem(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    per_token_scale: Tensor | None,
    bias: Tensor | None,
    group_list: Tensor | None,
    group_list_type: int,
    output_dtype: torch.dtype,
    act_type: int,
) -> Problem:
    check_dtype("x", x.dtype, (torch.int8,))
    check_dtype("weight", weight.dtype, (torch.int8,))
    check_rank("x", x.shape, "M, K")
    check_rank("weight", weight.shape, "E, K, N")
    check_inner_size(x.shape, weight.shape, axis=1)
    check_device("weight", weight.device, x.device)
    experts, _, columns = weight.shape
    check_operand("scale", scale, (experts, columns), x.device)
    check_operand("per_token_scale", per_token_scale, x.shape[:1], x.device)
    check_operand("bias", bias, (experts, columns), x.device, (torch.int32,))
    if group_list is None and experts != 1:
        raise ValueError(f"group_list=None needs a weight of one expert, got the shape {tuple(weight.shape)}")
    check_group_list(
        x.new_empty(1, dtype=torch.int64) if group_list is None else group_list, group_list_type, experts, x.device
    )
    check_dtype("output_dtype", output_dtype, (torch.float16, torch.bfloat16, torch.int8))
    if act_type not in _ACT_TYPES:
        raise ValueError(
            f"act_type must be 0 (none), 1 (ReLU), 2 (tanh GELU), 4 (fast GELU) or 5 (SiLU), got {act_type}"
        )
    return Problem(
        "quant_gmm",
        x.device,
        Encoding.default(_INT8),
        tuple(weight.shape),
        torch.int8,
        output_dtype,
        static_scale=per_token_scale is not None,
        bias_dtype=None if bias is None else bias.dtype,
        group_list_type=group_list_type,
        activation=_ACT_TYPES[act_type],
    )


def _fake(x: Tensor, weight: Tensor, *rest: object) -> Tensor:
    problem = quant_gmm_problem(x, weight, *rest)  # type: ignore[arg-type]
    return x.new_empty((x.shape[0], weight.shape[2]), dtype=problem.out_dtype)


@kernel_op(
    "quant_gmm(Tensor x, Tensor weight, Tensor scale, Tensor? per_token_scale, Tensor? bias, Tensor? group_list, "
    "int group_list_type, ScalarType output_dtype, int act_type) -> Tensor",
    _fake,
)
def _quant_gmm(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    per_token_scale: Tensor | None,
    bias: Tensor | None,
    group_list: Tensor | None,
    group_list_type: int,
    output_dtype: torch.dtype,
    act_type: int,
) -> Tensor:
    rest = (per_token_scale, bias, group_list, group_list_type, output_dtype, act_type)
    problem = quant_gmm_problem(x, weight, scale, *rest)
    rows, (experts, inner, columns) = x.shape[0], weight.shape
    if group_list is None:
        group_list = torch.full((1,), rows, dtype=torch.int64, device=x.device)
    group_list = validated_group_list(group_list, group_list_type, rows)
    if 0 in (rows, experts, columns):
        return x.new_zeros((rows, columns), dtype=output_dtype)
    if inner == 0:  # A column of zeros gives the same sums, and spares the kernels this case.
        return _quant_gmm(x.new_zeros(rows, 1), weight.new_zeros(experts, 1, columns), scale, *rest)
    y: Tensor = choose(problem).run(
        dense(x),
        dense(weight),
        dense(scale.float()),
        None if per_token_scale is None else dense(per_token_scale.float()),
        dense_or_none(bias),
        group_list,
    )
    return y


def _with_defaults(
    run: Callable[..., Tensor],
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    per_token_scale: Tensor | None = None,
    bias: Tensor | None = None,
    group_list: Tensor | None = None,
    group_list_type: int | None = 0,
    output_dtype: torch.dtype | None = None,
    act_type: int | None = 0,
) -> Tensor:
    """MindSpeed's arguments, settled in one place so that the op and its Meta function cannot disagree."""
    if offset is not None:
        raise ValueError("offset is reserved, and must be None")
    if scale.dtype == torch.int64:  # An encoded scale has the bits of an fp32 number in its low half.
        scale = scale.contiguous().unsqueeze(-1).view(torch.float32).reshape(*scale.shape, 2)[..., 0]
    options = (group_list_type or 0, output_dtype or torch.float16, act_type or 0)
    return run(x, weight, scale, per_token_scale, bias, group_list, *options)


def _fake_npu_quant_gmm(*operands: Tensor, **options: Any) -> Tensor:
    installed_backends()  # Backends set up their graph lowering when they are discovered.
    return _with_defaults(_fake, *operands, **options)


def _npu_quant_gmm(*operands: Tensor, **options: Any) -> Tensor:
    return _with_defaults(_quant_gmm, *operands, **options)


# Not a `kernel_op`, since this schema has keyword arguments.
LIBRARY.define(
    "npu_quant_gmm(Tensor x, Tensor weight, Tensor scale, *, Tensor? offset=None, Tensor? per_token_scale=None, "
    "Tensor? bias=None, Tensor? group_list=None, int? group_list_type=0, ScalarType? output_dtype=None, "
    "int? act_type=0) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
LIBRARY.impl("npu_quant_gmm", _npu_quant_gmm, "CompositeExplicitAutograd")
torch.library.register_fake("qruntime::npu_quant_gmm", _fake_npu_quant_gmm, lib=LIBRARY)
IMPLEMENTATIONS[torch.ops.qruntime.npu_quant_gmm.default] = _npu_quant_gmm


def quant_gmm(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    per_token_scale: Tensor | None = None,
    bias: Tensor | None = None,
    group_list: Tensor | None = None,
    group_list_type: int = 0,
    output_dtype: torch.dtype | None = None,
    act_type: int = 0,
) -> Tensor:
    """Compute `act((x @ weight + bias) * scale * per_token_scale)` for each expert's rows.

    Args:
        x: int8 `[M, K]`, sorted by expert.
        weight: int8 `[E, K, N]`.
        scale: `[E, N]`.
        offset: Reserved; must be None.
        per_token_scale: `[M]`.
        bias: int32 `[E, N]`.
        group_list: Each expert's running total of rows (`group_list_type` 0) or count (1). None needs E = 1.
        output_dtype: fp16 (the default), bf16, or int8, which is rounded half to even and saturated.
        act_type: 0 none, 1 ReLU, 2 tanh GELU, 4 `y * sigmoid(1.702 y)`, 5 SiLU.
    """
    if offset is not None:
        raise ValueError("offset is reserved, and must be None")
    for name, tensor in (("x", x), ("weight", weight), ("scale", scale)):
        check_is_tensor(name, tensor)
    run = torch.ops.qruntime.quant_gmm if torch.compiler.is_compiling() else _quant_gmm
    # No gradient is defined, so the scales leave the graph here.
    per_token_scale = per_token_scale.detach() if isinstance(per_token_scale, Tensor) else per_token_scale
    y: Tensor = run(
        x,
        weight,
        scale.detach(),
        per_token_scale,
        bias,
        group_list,
        group_list_type,
        output_dtype or torch.float16,
        act_type,
    )
    return y
