"""Run the contract suite against one backend, and print what it passed, declined and failed."""

import argparse
import collections
import typing
from typing import Any

import torch

from qruntime._cli.common import table
from qruntime._dispatch.interface import Backend, Op
from qruntime._dispatch.registry import get_backend
from qruntime._quant.format import Format

_OPS = typing.get_args(Op)
_STATUSES = ("passed", "declined", "failed")
_LINES_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="a backend that `qruntime doctor` lists")
    parser.add_argument("--full", action="store_true", help="run every element at every granularity, not a sample")
    parser.add_argument("--op", action="append", choices=_OPS, help="run only this op (may be repeated)")
    parser.add_argument("--element", action="append", help="run only such weights, as in int4 (may be repeated)")
    parser.add_argument("--device", help="such as cuda:1 (default: the backend's own type of device)")


def _check_backend_and_device(backend: Backend, device: str | None) -> None:
    """Faults that would otherwise show as hundreds of declined or failed cases."""
    for kernel in backend.kernels:
        if kernel.op not in _OPS:
            raise ValueError(f"the kernel {kernel.name!r} is for the op {kernel.op!r}; the ops are {', '.join(_OPS)}")
    if device and backend.device_type not in (None, torch.device(device).type):
        raise ValueError(f"the backend {backend.name!r} runs on {backend.device_type}, not on {device}")
    torch.empty(0, device=device or backend.device_type or "cpu")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    from tqdm.auto import tqdm

    from qruntime.testing import cases, check

    backend = get_backend(arguments.name)
    _check_backend_and_device(backend, arguments.device)
    if backend.device_type == "npu":  # Otherwise the weight-only matmul of A2 and A3 sums in a varying order.
        torch.use_deterministic_algorithms(True, warn_only=True)
    elements = {Format.parse(element).element for element in arguments.element or ()}
    results = []
    for case in tqdm(cases(arguments.full), "checking", unit="case", delay=1, leave=False, disable=None):
        element = Format.parse(case.format).element
        if case.op in (arguments.op or _OPS) and (not elements or element in elements):
            outcome = check(case, backend, arguments.device)
            results.append({"case": str(case), "op": case.op, "element": element, **vars(outcome)})
    counts = {status: sum(result["status"] == status for result in results) for status in _STATUSES}
    return {"backend": backend.name, "ok": counts["passed"] > 0 and not counts["failed"], **counts, "cases": results}


def _cell(statuses: list[str]) -> str:
    if set(statuses) == {"declined"}:
        return "declined"
    counts = (f"{statuses.count(status)} {status}" for status in _STATUSES if status in statuses)
    return ", ".join(counts).replace("failed", "FAILED") or "-"


def _section(title: str, lines: list[str]) -> str:
    more = [f"and {len(lines) - _LINES_SHOWN} more, which --json lists"] if len(lines) > _LINES_SHOWN else []
    return "\n  ".join([title, *lines[:_LINES_SHOWN], *more]) if lines else ""


def show(result: dict[str, Any]) -> str:
    cases, statuses = result["cases"], collections.defaultdict(list)
    for case in cases:
        statuses[case["element"], case["op"]].append(case["status"])
    ops, elements = (list(dict.fromkeys(case[key] for case in cases)) for key in ("op", "element"))
    grid = table(["weights", *ops], [[element, *(_cell(statuses[element, op]) for op in ops)] for element in elements])

    reasons = collections.Counter(case["detail"] for case in cases if case["status"] == "declined")
    failures = [f"{case['case']}: {case['detail'].splitlines()[-1]}" for case in cases if case["status"] == "failed"]
    total = f"{result['backend']}: " + ", ".join(f"{result[status]} {status}" for status in _STATUSES)
    sections = (
        grid,
        _section("Declined:", [f"{count} x {reason}" for reason, count in reasons.most_common()]),
        _section("Failed:", failures),
        total if result["passed"] or result["failed"] else f"{total}; no kernel ran, so nothing was checked",
    )
    return "\n\n".join(filter(None, sections))
