"""Everything that needs a GPU, in one command: whole bf16 models, the checks, the benchmarks and tuning.

It runs from the checkout and installs nothing. It needs torch, triton, numpy and pytest, and no network or C++ build.
Its JSON report is rewritten every few seconds, and each stage is printed as it ends, so a run that is cut off leaves
what it had found.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.gpu.journal import Journal

ROOT = Path(__file__).resolve().parents[2]
_CHECKS = [f"tests/cuda/check_{name}.py" for name in ("program", "models", "runtime", "contract", "exactness")]
_DEADLINES = {"decoding": 170, "checks": 400, "benchmarks": 570}
"""In seconds from the start, so that a stage gets the time that the earlier ones leave."""
_SECONDS_FOR_A_CHECK = 120
_SECONDS_BETWEEN_REPORTS = 2
_DESCRIBE = """
import json, torch, triton
gpu = torch.cuda.get_device_properties(0) if torch.cuda.is_available() else None
print(json.dumps({"torch": torch.__version__, "cuda": torch.version.cuda, "rocm": torch.version.hip,
                  "triton": triton.__version__, "gpu": gpu and gpu.name, "gpu_bytes": gpu.total_memory if gpu else 0}))
"""
_ONE_LAUNCH = """
import torch, qruntime as qr
with qr.use_backend("cuda"):
    qr.quantize(torch.ones(1, 64, device="cuda"), "int8").codes.tolist()
"""


def _environment(scratch: Path, rehearse: str | None) -> dict[str, str]:
    """Make the checkout importable, with the entry points that an install would register."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    points = project["entry-points"]["qruntime"]
    info = scratch / f"qruntime-{project['version']}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: qruntime\nVersion: {project['version']}\n")
    (info / "entry_points.txt").write_text(
        "[qruntime]\n" + "".join(f"{n} = {points[n]}\n" for n in ("reference", "cuda"))
    )
    # Some wheels install a top-level `tests`, which would win over the checkout's plain folder.
    (scratch / "tests").mkdir()
    (scratch / "tests" / "__init__.py").write_text(f"__path__ = [{str(ROOT / 'tests')!r}]\n")
    paths = (scratch, ROOT, ROOT / "backends", os.environ.get("PYTHONPATH"))
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "OMP_NUM_THREADS": "1",
        "TRITON_INTERPRET": str(int(bool(rehearse))),
        "QRUNTIME_CUDA_REHEARSE_AS": rehearse or "90",
        "QRUNTIME_CUDA_PRECOMPILE": "0",  # Each check needs one batch size.
    }


def run_to_the_end(command: list[str], journal: Journal, environment: dict[str, str], deadline: float) -> None:
    """Start the command again after each crash, for as long as it gets further and there is time."""
    waiting, output = None, ""
    while waiting != 0 and (seconds := deadline - time.monotonic()) > 0:
        try:
            arguments = [*command, f"--journal={journal.path}"]
            done = subprocess.run(arguments, cwd=ROOT, env=environment, timeout=seconds, capture_output=True, text=True)
        except subprocess.TimeoutExpired:
            break
        output, before = done.stdout + done.stderr, waiting
        waiting = sum(entry["status"] == "not run" for entry in journal.read().values())
        if waiting == before:
            break
    if not journal.read() or (waiting and output):
        journal.write(f"{journal.path.name} stopped early", "failed", detail=output[-3000:] or "out of time")


def run_checks(
    journals: list[Journal], environment: dict[str, str], selection: list[str], seconds_each: float, deadline: float
) -> None:
    # --noconftest: tests/conftest.py needs hypothesis.
    pytest = [sys.executable, "-m", "pytest", "-q", "--noconftest", "--tb=short", "-p", "no:cacheprovider"]
    pytest += ["-p", "benchmarks.gpu.journal", "-p", "no:faulthandler", f"--seconds-each={seconds_each}"]
    pytest += ["--continue-on-collection-errors", "-m", "not full", *selection]

    def run_shard(index: int) -> None:
        run_to_the_end([*pytest, f"--shard={index}/{len(journals)}"], journals[index], environment, deadline)

    with concurrent.futures.ThreadPoolExecutor(len(journals)) as pool:
        list(pool.map(run_shard, range(len(journals))))


@contextlib.contextmanager
def reporting(path: Path, gather: Callable[[], dict[str, Any]]) -> Iterator[None]:
    """Keep the file current while the block runs. It says whether the block reached its end."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft, stop, finished = path.with_name(path.name + ".new"), threading.Event(), False

    def write() -> None:
        draft.write_text(json.dumps({"finished": finished, **gather()}, indent=1), "utf-8")
        draft.replace(path)

    def keep_writing() -> None:
        while not stop.wait(_SECONDS_BETWEEN_REPORTS):
            write()

    write()  # A path that cannot be written fails here, before any work.
    writer = threading.Thread(target=keep_writing)
    writer.start()
    try:
        yield
        finished = True
    finally:
        stop.set()
        writer.join()
        write()


def _print_figures(entry: dict[str, Any]) -> None:
    if line := entry.get("summary"):
        print(line)
    for key, found in entry.get("tuned", {}).items():
        print(
            f"{key}: {found['shipped_us']:.1f} us as shipped, {found['least_us']:.1f} us at best; use {found['best']}"
        )
    if "graph_us" in entry:
        graph, eager = entry["graph_us"]["qruntime"], entry["eager_us"]["qruntime"]
        print(f"{entry['name']}: {graph:.1f} us in a graph, {eager:.1f} us eager")
    for peer, speed_up in entry.get("speed_ups", {}).items():
        measured, target = speed_up["measured"], speed_up["target"]
        verdict = f" (an H100's target is {target}x: {'met' if measured >= target else 'MISSED'})" if target else ""
        print(f"    {measured:5.2f}x {peer}{'' if speed_up['in_graph'] else ', both eager'}{verdict}")
    for peer, reason in entry.get("absent_peers", {}).items():
        print(f"    no {peer}: {reason}")


def summarize(stage: str, entries: list[dict[str, Any]]) -> bool:
    """Print a stage's gist, and return whether everything ran and was right. A missed target is no failure."""
    for entry in [entry for entry in entries if entry["status"] == "failed"][:20]:
        print(f"FAILED {entry['name']}\n    {entry['detail'].strip()[-300:]}")
    for entry in entries:
        _print_figures(entry)
    counts = collections.Counter(entry["status"] for entry in entries)
    print(f"{stage}: " + ", ".join(f"{count} {status}" for status, count in sorted(counts.items())), flush=True)
    return all(entry["status"] in ("passed", "skipped") for entry in entries)


def _require_a_launch(environment: dict[str, str]) -> None:
    """Without a C compiler, say, every check would fail alike."""
    done = subprocess.run(
        [sys.executable, "-c", _ONE_LAUNCH], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"The backend cannot launch a kernel here:\n{done.stderr[-3000:]}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("build/gpu-check.json"))
    rehearsal = "run in Triton's interpreter, at tiny sizes, as this GPU: 90, or such as 80 or gfx942"
    parser.add_argument("--rehearse", nargs="?", const="90", metavar="ARCH", help=rehearsal)
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="run only these checks, as in pytest")
    arguments, start = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        scratch, rehearse = Path(folder), arguments.rehearse
        environment = _environment(scratch, rehearse)
        machine = json.loads(subprocess.check_output([sys.executable, "-c", _DESCRIBE], env=environment))
        if not (machine["gpu"] or rehearse):
            sys.exit("torch sees no GPU here. `make check-cuda` runs the checks that need none.")
        if not rehearse:
            _require_a_launch(environment)
        # Compiling takes most of the time, so the checks run side by side; what is timed has the GPU to itself.
        workers = 1 if rehearse else max(min(os.cpu_count() or 1, machine["gpu_bytes"] // (6 << 30), 12), 1)
        # The interpreter is slow, and CI machines are shared. A small card's few workers need longer too.
        allowance = 100 if rehearse else 12 / workers
        journals = {
            stage: [Journal(scratch / f"{stage}-{i}") for i in range(workers if stage == "checks" else 1)]
            for stage in _DEADLINES
            if not (stage == "decoding" and (rehearse or arguments.k))  # tests/ascend rehearses it, far more quickly.
        }
        ran_on, succeeded = f"the interpreter, as {rehearse}" if rehearse else machine["gpu"], True
        timing = [sys.executable, "-m", "tests.cuda.rehearse_benchmarks" if rehearse else "benchmarks.gpu.run"]

        def gather() -> dict[str, Any]:
            found = {stage: [x for each in own for x in each.read().values()] for stage, own in journals.items()}
            return {"ran_on": ran_on, "machine": machine, "seconds": time.monotonic() - start, **found}

        with reporting(arguments.output, gather):
            print(f"Checking with {workers} processes, into {arguments.output}: {machine}", flush=True)
            for stage, own in journals.items():
                deadline = start + allowance * _DEADLINES[stage]
                if stage == "checks":
                    selection = ["-k", arguments.k, *_CHECKS]
                    run_checks(own, environment, selection, allowance * _SECONDS_FOR_A_CHECK, deadline)
                elif stage == "decoding":
                    as_a_user = environment | {"QRUNTIME_CUDA_PRECOMPILE": "1"}
                    run_to_the_end([*timing, "--decoding"], own[0], as_a_user, deadline)
                else:
                    run_to_the_end(timing, own[0], environment, deadline)
                succeeded &= summarize(stage, gather()[stage])
    print(f"Ran on {ran_on}. The full report is {arguments.output}")
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
