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
from benchmarks import decoding
from benchmarks.gpu import tuning
from benchmarks.gpu.cases import CASES, TURNS, Call, Contest
from benchmarks.gpu.device import DEVICE, INTERPRETED, capture, device_is_lost, no_host_sync
from benchmarks.gpu.journal import DEVICE_LOST, Journal
from qruntime.backend import Backend
from qruntime_cuda import tune
from qruntime_cuda.gpu import Gpu, installed_gpu

DECODING = {f"{name} w4a16": shape for name, shape in decoding.SHAPES.items()}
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


def _run_case(name: str, backend: Backend | str, gpu: Gpu) -> dict[str, Any]:
    if name in DECODING:  # As a user runs it: with no backend forced, and so with every first trial.
        result = decoding.measure(DECODING[name], "w4a16", DEVICE)
        return result | {"summary": decoding.describe(name, result)}
    with qr.use_backend(backend), torch.no_grad():
        if name in CASES:
            return measure(CASES[name]())
        return tuning.sweep(tuning.SHAPES[name], gpu, _microseconds if INTERPRETED else tune.gpu_time)


def run_cases(names: list[str], journal: Journal, backend: Backend | str, gpu: Gpu) -> int:
    for name in journal.claim(names):
        journal.start(name)
        torch.manual_seed(0)
        try:
            faults = (result := _run_case(name, backend, gpu)).pop("faults", ())
            journal.write(name, "failed" if faults else "passed", detail="\n".join(faults), **result)
        except Exception:
            journal.write(name, "failed", detail=traceback.format_exc()[-3000:])
            if device_is_lost():
                return DEVICE_LOST
        print(json.dumps(journal.read()[name]), flush=True)
    return int(any(entry["status"] == "failed" for entry in journal.read().values()))


def main(backend: Backend | str = "cuda", gpu: Gpu | None = None) -> int:
    usual = [*CASES, *tuning.SHAPES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all: {', '.join(usual)}")
    parser.add_argument("--decoding", action="store_true", help="time whole models instead")
    parser.add_argument("--journal", type=Path, help="append each result to this file, and skip those in it")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(usual):
        parser.error(f"there is no case {min(unknown)!r}")
    names = list(DECODING) if arguments.decoding else arguments.cases or usual
    gpu = gpu or installed_gpu(torch.empty(0, device=DEVICE).device)
    with tempfile.TemporaryDirectory() as scratch:
        return run_cases(names, Journal(arguments.journal or Path(scratch, "journal")), backend, gpu)


if __name__ == "__main__":
    sys.exit(main())
