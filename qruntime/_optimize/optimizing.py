"""Give each part of a model the fastest path that it has."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import nn

from qruntime._api.conv import is_integer_convolution
from qruntime._families import family_of
from qruntime._lowering.family import CrossDecoder
from qruntime._lowering.weights import Unsupported
from qruntime._model.hf_libraries import library_of
from qruntime._optimize.replacement import remove_replacements
from qruntime._optimize.unaltered import is_replaced_by_others
from qruntime._torch_internals import unwrapped

_LEAST_SHARE = 0.02  # Of the weights, below which an eager part such as a task head is not listed.


@dataclass(frozen=True)
class Optimization:
    """What `optimize` did. The path and the reason are those of the part that holds most of the weights."""

    path: Literal["native", "graph", "eager"]
    reason: str
    """Why it is no faster path. For a program, it names any kernels that have failed their first trial."""
    parts: dict[str, "Optimization"] = field(default_factory=dict, hash=False)
    """By module name, each part that does real work. The whole model's name is empty."""

    def __str__(self) -> str:
        if len(self.parts) > 1:
            return "; ".join(f"{name}: {part}" for name, part in self.parts.items())
        return f"{self.path}: {self.reason}" if self.reason else self.path

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"parts": {}} | state)


def optimize_model(
    model: nn.Module, cache_format: str | None, compile: bool, attach_methods: Callable[[nn.Module], None] | None = None
) -> Optimization:
    """`attach_methods` adds those of the layers above. Added later, they would count as a change to the model."""
    if not isinstance(cache_format, str | None) or cache_format not in (None, "int8"):
        raise ValueError(f"cache_format must be None or 'int8', got {cache_format!r}")
    model = unwrapped(model)
    remove_replacements(model)
    if attach_methods:
        attach_methods(model)
    for part in model.modules():
        if hasattr(type(part), "generate") and any(isinstance(family_of(m), CrossDecoder) for m in part.modules()):
            from qruntime._optimize.suppressed_tokens import attach_logits_processors  # It imports transformers.

            attach_logits_processors(part)
    outcomes = dict(_attach_programs(model, cache_format == "int8"))
    captures = _attach_captures(model)
    found = dict(_parts(model, "", outcomes | captures))
    # A network that could not be captured is listed too, beside those of its parts that could.
    found |= {
        n: captures[m] for n, m in model.named_modules() if m in captures and any(_is_inside(p, n) for p in found)
    }
    least = _LEAST_SHARE * _size(model)
    main = max(found, key=lambda name: _own_size(model, name, found))
    parts = {n: p for n, p in found.items() if n == main or p.path != "eager" or _size(model.get_submodule(n)) >= least}
    path, reason = parts[main].path, parts[main].reason
    if compile and path == "eager":
        try:
            _attach_compiled(model)
            path = "graph"
        except Unsupported as error:
            reason += f"; and {error}"
        parts[main] = Optimization(path, reason)
    return Optimization(path, reason, parts)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _is_inside(name: str, outer: str) -> bool:
    return name != outer and (not outer or name.startswith(f"{outer}."))


def _own_size(model: nn.Module, name: str, parts: Iterable[str]) -> int:
    """Without the parts inside it."""
    inner = {id(p) for part in parts if _is_inside(part, name) for p in model.get_submodule(part).parameters()}
    return sum(p.numel() for p in model.get_submodule(name).parameters() if id(p) not in inner)


def _attach_captures(model: nn.Module) -> dict[nn.Module, Optimization]:
    if not any(map(is_integer_convolution, model.parameters())):
        return {}
    from qruntime._optimize.captured_forward import attach_captures  # Deferred: few models need it.

    return {part: Optimization("eager" if reason else "native", reason) for part, reason in attach_captures(model)}


def _attach_programs(module: nn.Module, has_int8_cache: bool) -> Iterator[tuple[nn.Module, Optimization]]:
    """Gives the outcome for each outermost part that has a program, and for those of a family that cannot have one."""
    if family_of(module):
        from qruntime._optimize.program_forward import ProgramForward  # Deferred: it imports transformers.

        # A base model inside one with a head gets its own, for the calls that the outer one passes on.
        parts = [part for part in module.modules() if family_of(part) and not is_replaced_by_others(part)]
        for part in parts:
            part.forward = ProgramForward(part, has_int8_cache)
        try:
            if module not in parts:
                raise Unsupported("its forward has been replaced")
            calls: Any = vars(module)["forward"].fast_path()
            yield module, Optimization(calls.model.executor.path, "; ".join(calls.model.executor.failures))
            return
        except Unsupported as error:
            remove_replacements(module)
            yield module, Optimization("eager", f"{type(module).__name__}: {error}")
    for child in module.children():
        yield from _attach_programs(child, has_int8_cache)


def _parts(module: nn.Module, name: str, outcomes: dict[nn.Module, Optimization]) -> Iterator[tuple[str, Optimization]]:
    inner = [outcomes[part] for part in module.modules() if part in outcomes]
    if (module in outcomes and inner[0].path != "eager") or all(outcome.path == "eager" for outcome in inner):
        title = type(module).__name__
        yield name, inner[0] if inner else Optimization("eager", f"{title} is of no family that has a native path")
        return
    for word, child in module.named_children():
        if not isinstance(child, nn.Embedding | nn.Linear):  # One such layer is one kernel already.
            yield from _parts(child, f"{name}.{word}".removeprefix("."), outcomes)


def _attach_compiled(model: nn.Module) -> None:
    if library_of(model) != "transformers":
        raise Unsupported("only a transformers model has a step to compile; torch.compile takes any other")
    from qruntime._optimize.compiled import CompiledGenerate  # Deferred: it imports transformers.

    generate = CompiledGenerate(model)
    generate.check()
    vars(model)["generate"] = generate
