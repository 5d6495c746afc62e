"""`quant_gmm`: MindSpeed's int8 grouped matmul on every device, and the op `npu_quant_gmm` with its schema."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qruntime._dispatch.interface import Problem
from qruntime._dispatch.registry import installed_backends
from qruntime._dispatch.selection import choose
from qruntime._ops.activations import ACTIVATIONS
from qruntime._ops.checks import check_device, check_dtype, check_inner_size, check_is_tensor, check_operand, check_rank
from qruntime._ops.groups import check_group_list, expert_of_each, float_grouped_gemm, group_ends, validated_group_list
from qruntime._ops.registration import IMPLEMENTATIONS, LIBRARY, composite_op, dense, dense_or_none, kernel_op
from qruntime._quant.format import Format
from qruntime._quant.packed import Encoding
from qruntime._torch_internals import below_autograd, needs_grad

_ACT_TYPES = {0: None, 1: "relu", 2: "gelu_tanh", 4: "quick_gelu", 5: "silu"}
_INT8 = Format("int8")
_SCHEMA = (
    "(Tensor x, Tensor weight, Tensor scale, Tensor? per_token_scale, Tensor? bias, Tensor? group_list, "
    "int group_list_type, ScalarType output_dtype, int act_type) -> Tensor"
)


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


@kernel_op(f"quant_gmm{_SCHEMA}", _fake)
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


class _WithGradients(torch.autograd.Function):
    """The kernel's result, with gradients for the two scales. The other operands are integers."""

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        return _quant_gmm(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:6])
        ctx.group_list_type, ctx.activation = inputs[6], _ACT_TYPES[inputs[8]]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale, per_token_scale, bias, group_list = ctx.saved_tensors
        rows = x.shape[0]
        if group_list is None:
            group_list = torch.full((1,), rows, device=x.device)
        ends = group_ends(group_list.long(), ctx.group_list_type, rows)
        experts = expert_of_each(rows, ends)
        # Zeros for the rows past the last group, which so add nothing to either gradient.
        sums = float_grouped_gemm(x.float(), weight.mT.float(), ends, None if bias is None else bias.float())
        by_column = scale.float()[experts]
        by_row = 1.0 if per_token_scale is None else per_token_scale.float()[:, None]
        grad = grad.float()
        if ctx.activation is not None:
            (grad,) = torch.func.vjp(ACTIVATIONS[ctx.activation], sums * by_column * by_row)[1](grad)
        grad = grad * sums
        grad_scale = grad.new_zeros(scale.shape).index_add(0, experts, grad * by_row)
        grad_per_token = None if per_token_scale is None else (grad * by_column).sum(1)
        return None, None, grad_scale, grad_per_token, *[None] * 5


@composite_op(f"tracked_quant_gmm{_SCHEMA}")
def _tracked_quant_gmm(*arguments: Any) -> Tensor:
    y: Tensor = (_WithGradients.apply if needs_grad(*arguments[2:4]) else _quant_gmm)(*arguments)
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


def _npu_quant_gmm_with_gradients(x: Tensor, weight: Tensor, scale: Tensor, **options: Any) -> Tensor:
    if needs_grad(scale, options.get("per_token_scale")):
        return _with_defaults(_WithGradients.apply, x, weight, scale, **options)
    with below_autograd():
        y: Tensor = torch.ops.qruntime.npu_quant_gmm(x, weight, scale, **options)
    return y


# Not a `kernel_op`, since this schema has keyword arguments.
LIBRARY.define(
    "npu_quant_gmm(Tensor x, Tensor weight, Tensor scale, *, Tensor? offset=None, Tensor? per_token_scale=None, "
    "Tensor? bias=None, Tensor? group_list=None, int? group_list_type=0, ScalarType? output_dtype=None, "
    "int? act_type=0) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
LIBRARY.impl("npu_quant_gmm", _npu_quant_gmm, "CompositeExplicitAutograd")
LIBRARY.impl("npu_quant_gmm", _npu_quant_gmm_with_gradients, "Autograd")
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
    if per_token_scale is not None:
        check_is_tensor("per_token_scale", per_token_scale)
    run = torch.ops.qruntime.tracked_quant_gmm if torch.compiler.is_compiling() else _tracked_quant_gmm
    options = (group_list_type, output_dtype or torch.float16, act_type)
    y: Tensor = run(x, weight, scale, per_token_scale, bias, group_list, *options)
    return y
