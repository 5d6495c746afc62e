"""Everything that needs a GPU, in one command: the checks, then the benchmarks, into one JSON file.

It runs from the checkout and installs nothing. It needs torch, triton, numpy and pytest, and no network or C++ build.
"""

import argparse
import collections
import concurrent.futures
import json
import os
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path
from typing import Any

from benchmarks.gpu.journal import Journal

ROOT = Path(__file__).resolve().parents[2]
_CHECKS = [f"tests/cuda/check_{name}.py" for name in ("contract", "exactness", "runtime")]
_SECONDS_FOR_CHECKS, _SECONDS_IN_ALL = 370, 560
_DESCRIBE = """
import json, torch, triton
gpu = torch.cuda.get_device_properties(0) if torch.cuda.is_available() else None
print(json.dumps({"torch": torch.__version__, "cuda": torch.version.cuda, "triton": triton.__version__,
                  "gpu": gpu and gpu.name, "gpu_bytes": gpu.total_memory if gpu else 0}))
"""


def _environment(scratch: Path, rehearse: bool) -> dict[str, str]:
    """Make the checkout importable, with the entry points that an install would register."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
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
        "TRITON_INTERPRET": str(int(rehearse)),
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


def _run_checks(scratch: Path, environment: dict[str, str], workers: int, only: str, deadline: float) -> list[Any]:
    # --noconftest: tests/conftest.py needs hypothesis.
    pytest = [sys.executable, "-m", "pytest", "-q", "--noconftest", "--tb=short", "-p", "no:cacheprovider"]
    pytest += ["-p", "benchmarks.gpu.journal", "-m", "not full", "-k", only, *_CHECKS]
    journals = [Journal(scratch / f"checks-{index}") for index in range(workers)]

    def run_shard(index: int) -> None:
        run_to_the_end([*pytest, f"--shard={index}/{workers}"], journals[index], environment, deadline)

    with concurrent.futures.ThreadPoolExecutor(workers) as pool:
        list(pool.map(run_shard, range(workers)))
    return [entry for journal in journals for entry in journal.read().values()]


def summarize(report: dict[str, Any]) -> bool:
    """Print the report's gist, and return whether everything ran and was right. A missed target is no failure."""
    entries = report["checks"] + report["benchmarks"]
    for entry in [entry for entry in entries if entry["status"] == "failed"][:20]:
        print(f"FAILED {entry['name']}\n    {entry['detail'].strip()[-300:]}")
    for entry in report["benchmarks"]:
        for peer, speed_up in entry.get("speed_ups", {}).items():
            measured, target = speed_up["measured"], speed_up["target"]
            times = f"{entry['graph_us']['qruntime']:8.1f} us in a graph, {entry['eager_us']['qruntime']:8.1f} us eager"
            verdict = "met" if measured >= target else "MISSED"
            print(f"{entry['name']:16}{times}, {measured:5.2f}x {peer} (target {target}x, {verdict})")
    for part in ("checks", "benchmarks"):
        counts = collections.Counter(entry["status"] for entry in report[part])
        print(f"{part}: " + ", ".join(f"{count} {status}" for status, count in sorted(counts.items())))
    return all(entry["status"] in ("passed", "skipped") for entry in entries)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("build/gpu-check.json"))
    parser.add_argument("--rehearse", action="store_true", help="run in Triton's interpreter, at tiny sizes")
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="run only these checks, as in pytest")
    arguments, start = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        environment = _environment(scratch, arguments.rehearse)
        machine = json.loads(subprocess.check_output([sys.executable, "-c", _DESCRIBE], env=environment))
        if not (machine["gpu"] or arguments.rehearse):
            sys.exit("torch sees no NVIDIA GPU here. `make check-cuda` runs the checks that need none.")
        # Compiling takes most of the time, so the checks run side by side; benchmarks have the GPU to themselves.
        workers = 1 if arguments.rehearse else max(min(os.cpu_count() or 1, machine["gpu_bytes"] // (6 << 30), 12), 1)
        allowance = 100 if arguments.rehearse else 1  # The interpreter is slow, and CI machines are shared.
        print(f"Checking with {workers} processes: {machine}", flush=True)
        checks = _run_checks(scratch, environment, workers, arguments.k, start + allowance * _SECONDS_FOR_CHECKS)
        print("Benchmarking", flush=True)
        journal = Journal(scratch / "benchmarks")
        benchmarks = [sys.executable, "-m", "benchmarks.gpu.run"]
        run_to_the_end(benchmarks, journal, environment, start + allowance * _SECONDS_IN_ALL)
        report = {"ran_on": "the interpreter" if arguments.rehearse else machine["gpu"], "machine": machine}
        report |= {"seconds": time.monotonic() - start, "checks": checks, "benchmarks": list(journal.read().values())}
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text(json.dumps(report, indent=1))
    succeeded = summarize(report)
    print(f"Ran on {report['ran_on']}. The full report is {arguments.output}")
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
