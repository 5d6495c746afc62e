"""Describe the documented names and flags, and the ops, as JSON; and find what a later description has broken.

`python -m tests.release.surface` writes the snapshot anew, for a release or for a break that the changelog explains.
"""

import argparse
import dataclasses
import importlib
import inspect
import json
import re
from pathlib import Path

import torch

import qruntime as qr
from qruntime._cli.main import _parser

MODULES = (
    "",
    "backend",
    "distributed",
    "nn",
    "readers",
    "testing",
    "integrations.diffusers",
    "integrations.transformers",
)
REQUIRED = "(required)"
ROOT = Path(__file__).parents[2]
SNAPSHOT = Path(__file__).with_name("surface.json")


def _default(parameter):
    return REQUIRED if parameter.default is parameter.empty else repr(parameter.default)


def _parameters(function):
    found = inspect.signature(function).parameters.values()
    kinds = inspect.Parameter
    return {
        "positional": [p.name for p in found if p.kind in (kinds.POSITIONAL_ONLY, kinds.POSITIONAL_OR_KEYWORD)],
        "variadic": [p.kind.name for p in found if p.kind in (kinds.VAR_POSITIONAL, kinds.VAR_KEYWORD)],
        "defaults": {p.name: _default(p) for p in found if p.kind not in (kinds.VAR_POSITIONAL, kinds.VAR_KEYWORD)},
    }


def _is_ours(value):
    return str(getattr(value, "__module__", "")).partition(".")[0] == "qruntime"


def _members(cls):
    for base in filter(_is_ours, cls.__mro__):
        yield from (name for name in (*vars(base), *inspect.get_annotations(base)) if not name.startswith("_"))
    if _is_ours(cls.__init__) or dataclasses.is_dataclass(cls):
        yield "__init__"


def _described(name, value):
    if inspect.isclass(value) and _is_ours(value):
        bases = [base.__name__ for base in value.__mro__[1:] if not _is_ours(base) and base.__name__[0] != "_"]
        yield name, {"bases": bases, "abstract": sorted(getattr(value, "__abstractmethods__", ()))}
        for member in _members(value):
            yield from _described(f"{name}.{member}", getattr(value, member, None))
    else:
        yield name, _parameters(value) if inspect.isfunction(value) or inspect.ismethod(value) else {}


def _results():
    """Their classes have no public name."""
    report = qr.quantize_model(torch.nn.Linear(4, 4), "int8")
    explanation = qr.explain(torch.ones(1, 4), qr.quantize(torch.ones(4, 4), "int8"))
    return report, report.weights[0], explanation, qr.list_backends()[0], qr.optimize(torch.nn.Linear(4, 4))


def _names():
    for module in (importlib.import_module(f"qruntime.{name}".rstrip(".")) for name in MODULES):
        for name in module.__all__:
            yield from _described(f"{module.__name__}.{name}", getattr(module, name))
    for result in _results():
        described = _described(type(result).__name__, type(result))
        yield from ((name, facts) for name, facts in described if not name.endswith("__init__"))


def _ops():
    """Exported programs call these. The command line's compiled step has an op that no program holds."""
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith("qruntime::") and schema.name != "qruntime::numbered_layer":
            defaults = {a.name: repr(a.default_value) if a.has_default_value() else REQUIRED for a in schema.arguments}
            positional = [argument.name for argument in schema.arguments if not argument.kwarg_only]
            yield schema.name, {"positional": positional, "defaults": defaults}


def _commands():
    (commands,) = (action for action in _parser()._actions if isinstance(action, argparse._SubParsersAction))
    for command, parser in {"": _parser(), **commands.choices}.items():
        actions = {name: action for action in parser._actions for name in action.option_strings or [action.dest]}
        actions = {name: action for name, action in actions.items() if not isinstance(action, type(commands))}
        title = f"$ qruntime {command}".strip()
        positional = [name for name, action in actions.items() if not action.option_strings]
        defaults = {name: REQUIRED if action.required else repr(action.default) for name, action in actions.items()}
        yield title, {"positional": positional, "defaults": defaults}
        for name, action in actions.items():
            if action.option_strings:
                yield f"{title} {name}", {"takes": f"{type(action).__name__} {action.nargs}"}
            if action.choices:
                yield f"{title} {name} choices", {"choices": list(action.choices)}


def surface():
    return dict(sorted([*_names(), *_ops(), *_commands()], key=lambda item: item[0]))


def documented(described):
    """Only what the manual's code shows is promised. Ops always are, since exported programs call them."""
    manual = "".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", manual, re.DOTALL))
    words = {*re.findall(r"\w+", code), *re.findall(r"-*\w[\w-]*", code), "__init__", "$", "choices"}
    words |= {type(result).__name__ for result in _results()}
    return {name: facts for name, facts in described.items() if "::" in name or words >= set(re.split("[. ]", name))}


def _changes(old, new):
    before, now = old.get("positional", []), new.get("positional", [])
    if now[: len(before)] != before:
        yield f"its positional parameters were {before}, and are {now}"
    before, now = old.get("defaults", {}), new.get("defaults", {})
    for name, default in before.items():
        # A default that becomes None is taken to be applied later, as when a flag has to tell whether it was given.
        if name not in now or (default != REQUIRED and now[name] not in (default, "None")):
            yield f"{name} had the default {default}, and now {now.get(name, 'is gone')}"
    yield from (f"{name} is new and required" for name in now if now[name] == REQUIRED and name not in before)
    for key in ("bases", "choices", "variadic"):
        yield from (f"its {key} lost {item}" for item in old.get(key, ()) if item not in new.get(key, ()))
    yield from (f"{name} is newly abstract" for name in new.get("abstract", ()) if name not in old.get("abstract", ()))
    if old.get("takes") != new.get("takes"):
        yield f"it took {old.get('takes')}, and takes {new.get('takes')}"


def breaks(old, new):
    """What a program written against `old` could trip over. Additions are free."""
    gone = [f"{name} is gone" for name in old if name not in new]
    return gone + [f"{name}: {change}" for name in old if name in new for change in _changes(old[name], new[name])]


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(facts)}" for name, facts in documented(surface()).items())
    SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n")
