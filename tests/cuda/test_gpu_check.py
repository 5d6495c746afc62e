"""`make gpu-check` goes on after a crash, and never calls unfinished work a success."""

import os
import sys
import time

from benchmarks.gpu.check import ROOT, run_to_the_end, summarize
from benchmarks.gpu.journal import Journal

WORKER = """
import os, sys
from pathlib import Path
from benchmarks.gpu.journal import Journal

journal = Journal(Path(sys.argv[-1].removeprefix("--journal=")))
for name in journal.claim(sys.argv[1:-1]):
    journal.start(name)
    if name == "crash":
        os._exit(9)
    journal.write(name, "passed")
"""


def run(tmp_path, program, *names, seconds=300):
    journal, environment = Journal(tmp_path / "journal"), os.environ | {"PYTHONPATH": str(ROOT)}
    run_to_the_end([sys.executable, "-c", program, *names], journal, environment, time.monotonic() + seconds)
    return journal.read()


def test_a_crash_costs_one_result(tmp_path):
    entries = run(tmp_path, WORKER, "before", "crash", "after")
    assert [entry["status"] for entry in entries.values()] == ["passed", "failed", "passed"]
    assert not summarize({"checks": list(entries.values()), "benchmarks": []})


def test_a_process_that_cannot_start_is_a_failure(tmp_path):
    (entry,) = run(tmp_path, "import no_such_module").values()
    assert entry["status"] == "failed" and "no_such_module" in entry["detail"]


def test_running_out_of_time_is_a_failure(tmp_path):
    (entry,) = run(tmp_path, "import time; time.sleep(60)", seconds=0.2).values()
    assert (entry["status"], entry["detail"]) == ("failed", "out of time")


def test_a_missed_target_is_shown_but_is_no_failure(capsys):
    times = {"graph_us": {"qruntime": 30.0}, "eager_us": {"qruntime": 50.0}}
    entry = {"name": "case", "status": "passed", "speed_ups": {"peer": {"measured": 2.0, "target": 2.5}}, **times}
    assert summarize({"checks": [], "benchmarks": [entry]})
    assert "MISSED" in capsys.readouterr().out
