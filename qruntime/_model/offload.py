"""Keep a model's experts or large tables in host memory and run them there, wherever the rest of the model is."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from qruntime._model.hf_libraries import library_of
from qruntime._model.report import listed
from qruntime._model.targets import find_targets, matches
from qruntime._ops.transfers import staged, to_host
from qruntime._torch_internals import forward_hooks, tree_leaves, tree_map_only

_LISTS = (nn.ModuleList, nn.ModuleDict)


def _is_plain_data(x: Tensor) -> bool:
    """Whether it can cross as bytes, which neither autograd nor a compiler can follow."""
    return x.numel() > 0 and not (x.requires_grad or torch.compiler.is_compiling())


class _Crossing:
    """The hooks of offloaded experts: activations and routing go to the host, and the result comes back."""

    device: torch.device
    dtype: torch.dtype

    def inward(self, experts: nn.Module, args: Any, kwargs: Any) -> Any:
        x = next(t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor) and t.is_floating_point())
        self.device, self.dtype = x.device, x.dtype
        # The device's autocast does not reach the CPU, so x may differ from the weights.
        dtype = x.dtype if x.is_cpu else next(experts.parameters()).dtype
        leaving = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor) and t.device == x.device]
        is_joined = not x.is_cpu and all(map(_is_plain_data, leaving))
        arrived = dict(zip(map(id, leaving), to_host(leaving), strict=True)) if is_joined else {}

        def moved(t: Tensor) -> Tensor:
            return arrived.get(id(t), t).cpu().to(dtype if t is x else t.dtype)

        return tree_map_only(Tensor, moved, (args, kwargs))

    def outward(self, experts: nn.Module, args: Any, result: Any) -> Any:
        def moved(y: Tensor) -> Tensor:
            y = y.to(self.dtype) if y.is_floating_point() else y
            return staged(y, self.device).to(self.device, non_blocking=True) if _is_plain_data(y) else y.to(self.device)

        return result if self.device.type == "cpu" else tree_map_only(Tensor, moved, result)


class _TableCrossing(_Crossing):
    def inward(self, table: Any, args: Any, kwargs: Any) -> Any:
        self.device, self.dtype = tree_leaves((args, kwargs))[0].device, table.weight.dtype
        return tree_map_only(Tensor, Tensor.cpu, (args, kwargs))


def side_tables(model: Any) -> list[nn.Embedding]:
    """A transformers model's embeddings, except that of its inputs, from which it takes its device."""
    if library_of(model) != "transformers" or not model.can_generate():
        return []
    main = model.get_input_embeddings()
    return [module for module in model.modules() if isinstance(module, nn.Embedding) and module is not main]


def is_crossing_hook(hook: Any) -> bool:
    return isinstance(getattr(hook, "__self__", None), _Crossing)


def _apply_on_host(module: nn.Module, convert: Callable[[Tensor], Tensor], *arguments: Any, **options: Any) -> Any:
    """Stands in for the method behind `to` and `cuda`. It follows a cast, and ignores a move."""

    def on_host(tensor: Tensor) -> Tensor:
        wanted = convert(torch.empty(0, dtype=tensor.dtype, device="cpu"))
        if wanted.is_cpu or wanted.is_meta:
            return convert(tensor)
        return torch.empty_like(tensor, device="cpu") if tensor.is_meta else tensor.to(wanted.dtype)

    return type(module)._apply(module, on_host, *arguments, **options)


def stays_on_host(module: nn.Module) -> bool:
    return getattr(vars(module).get("_apply"), "func", None) is _apply_on_host


def find_experts(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost modules that hold only routed experts, by name: stacks, or the items of a list of experts."""
    stacks = {owner.module for target in find_targets(model) if target.role == "experts" for owner in target.owners}
    found = {}

    def visit(name: str, module: nn.Module, is_listed: bool) -> None:
        is_named = name.rpartition(".")[2] in ("experts", "local_experts", "routed_experts")
        is_whole = (is_listed or is_named) and not isinstance(module, _LISTS)
        if module in stacks or (is_whole and next(module.parameters(), None) is not None):
            found[name] = module
            return
        for word, child in module.named_children():
            visit(f"{name}.{word}".removeprefix("."), child, is_named)

    visit("", model, False)
    return found


def layer_of(name: str) -> int | None:
    """The first index in a module's name."""
    return next((int(word) for word in name.split(".") if word.isdecimal()), None)


def choose_experts(model: nn.Module, layers: Iterable[int | str] | int | str | None) -> list[nn.Module]:
    found = find_experts(model)
    if not found:
        raise ValueError(f"this {type(model).__name__} has no experts to offload")
    if layers is None:
        return list(found.values())
    indices = sorted({index for name in found if (index := layer_of(name)) is not None})
    chosen = []
    for layer in [layers] if isinstance(layers, int | str) else layers:
        if isinstance(layer, bool) or not isinstance(layer, int | str):
            raise TypeError(f"layers are indices or globs of module names, got {layer!r}")
        if isinstance(layer, str):
            names, is_dense = [name for name in found if matches(name, layer)], False
        else:
            index = layer + indices[-1] + 1 if layer < 0 and indices else layer
            names = [name for name in found if layer_of(name) == index]
            # A range may cover the dense layers that many models have among their first.
            is_dense = 0 <= index < max(indices, default=0)
        if not names and not is_dense:
            raise ValueError(f"the layer {layer!r} has no experts; they are at {listed(list(found))}")
        chosen += [found[name] for name in names]
    return chosen


def keep_on_host(experts: nn.Module) -> None:
    """Tensors on the meta device stay there, and a loader then reads them into host memory."""
    if not any(map(is_crossing_hook, forward_hooks(experts)[0].values())):
        if not any(tensor.is_meta for tensor in experts.parameters()):
            experts.cpu()
        crossing = _TableCrossing() if isinstance(experts, nn.Embedding) else _Crossing()
        experts.register_forward_pre_hook(crossing.inward, with_kwargs=True)
        experts.register_forward_hook(crossing.outward, prepend=True)
    for module in experts.modules():
        vars(module)["_apply"] = functools.partial(_apply_on_host, module)
