"""Time the CUDA backend against torch: `python -m benchmarks.gpu.run [CASE ...]`."""

import argparse
import json
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import qruntime as qr
from benchmarks.gpu.cases import CASES, TURNS, Call, Contest
from benchmarks.gpu.device import INTERPRETED, capture, device_is_lost, no_host_sync
from benchmarks.gpu.journal import DEVICE_LOST, Journal
from qruntime.backend import Backend

_SAMPLES = 1 if INTERPRETED else 15
_ROUNDS_IN_A_GRAPH = 1 if INTERPRETED else 4
_LARGEST_ERROR = 0.1
"""Of any row, against float inputs. Rounding two matmuls' inputs to fp8 explains about 0.05."""


def _microseconds(run: Callable[[], object]) -> float:
    if INTERPRETED:
        start = time.perf_counter()
        run()
        return 1e6 * (time.perf_counter() - start)
    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    before.record()
    run()
    after.record()
    after.synchronize()
    return 1e3 * before.elapsed_time(after)


def _time_in_turns(calls: dict[str, Call], graph: bool) -> dict[str, float]:
    """Median microseconds a call. The contestants alternate, so that they share any change of clock speed."""

    def batch(call: Call) -> Callable[[], None]:
        def run() -> None:
            for turn in range(_ROUNDS_IN_A_GRAPH * TURNS):
                call(turn % TURNS)

        return capture(run) if graph else run

    batches = {name: batch(call) for name, call in calls.items()}
    samples = [{name: _microseconds(run) for name, run in batches.items()} for _ in range(_SAMPLES)]
    return {name: statistics.median(s[name] for s in samples) / (_ROUNDS_IN_A_GRAPH * TURNS) for name in calls}


def _checked_error(who: str, found: Tensor, expected: Tensor) -> float:
    error = float(((found - expected.float()).norm(dim=1) / expected.float().norm(dim=1)).max())
    assert error < _LARGEST_ERROR, f"the result of {who} is off by {error:.3g}"
    return error


def _can_be_captured(call: Call) -> bool:
    """Outside sm_90 and sm_100, `grouped_mm` reads its offsets on the host."""
    try:
        with no_host_sync():
            call(0)
    except RuntimeError:
        return False
    return True


def measure(contest: Contest) -> dict[str, Any]:
    result = {"kernel": contest.kernel, "error": _checked_error("qruntime", contest.ours(0), contest.expected)}
    peers, result["absent_peers"] = {}, {}
    for name, peer in contest.peers.items():
        try:
            call = peer.make()
            _checked_error(name, peer.finish(call(0)), contest.expected)
            peers[name] = call
        except (AssertionError, RuntimeError, ValueError) as error:
            if INTERPRETED or device_is_lost():
                raise
            result["absent_peers"][name] = str(error).partition("\n")[0]
    ours = {"qruntime": contest.ours}
    graph = _time_in_turns(ours | {name: call for name, call in peers.items() if _can_be_captured(call)}, graph=True)
    eager = _time_in_turns(ours | peers, graph=False)
    speed_ups = {}
    for name in peers:
        times = graph if name in graph else eager
        measured = times[name] / times["qruntime"]
        speed_ups[name] = {"measured": measured, "target": contest.peers[name].target, "in_graph": name in graph}
    if INTERPRETED:  # Its times say nothing about a GPU.
        return result
    return result | {"graph_us": graph, "eager_us": eager, "speed_ups": speed_ups}


def run_cases(names: list[str], journal: Journal, backend: Backend | str) -> int:
    for name in journal.claim(names):
        journal.start(name)
        torch.manual_seed(0)
        try:
            with qr.use_backend(backend), torch.no_grad():
                journal.write(name, "passed", **measure(CASES[name]()))
        except Exception:
            journal.write(name, "failed", detail=traceback.format_exc()[-3000:])
            if device_is_lost():
                return DEVICE_LOST
        print(json.dumps(journal.read()[name]), flush=True)
    return int(any(entry["status"] == "failed" for entry in journal.read().values()))


def main(backend: Backend | str = "cuda") -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--journal", type=Path, help="append each result to this file, and skip those in it")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)!r}")
    with tempfile.TemporaryDirectory() as scratch:
        return run_cases(
            arguments.cases or list(CASES), Journal(arguments.journal or Path(scratch, "journal")), backend
        )


if __name__ == "__main__":
    sys.exit(main())
