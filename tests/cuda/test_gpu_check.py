"""`make gpu-check` goes on after a crash, and never calls unfinished work a success."""

import json
import os
import sys
import time

import pytest
import torch

from benchmarks.gpu import check
from benchmarks.gpu import run as benchmark
from benchmarks.gpu.cases import Contest, Peer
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
    assert not summarize("checks", list(entries.values()))


def test_a_process_that_cannot_start_is_a_failure(tmp_path):
    (entry,) = run(tmp_path, "import no_such_module").values()
    assert entry["status"] == "failed" and "no_such_module" in entry["detail"]


def test_running_out_of_time_is_a_failure(tmp_path):
    (entry,) = run(tmp_path, "import time; time.sleep(60)", seconds=0.2).values()
    assert (entry["status"], entry["detail"]) == ("failed", "out of time")


@pytest.mark.full
def test_a_check_that_hangs_or_a_file_that_cannot_be_imported_costs_only_itself(tmp_path):
    (tmp_path / "check_a.py").write_text("import no_such_module")
    (tmp_path / "check_b.py").write_text("import time\ndef test_hangs(): time.sleep(600)\ndef test_after(): pass")
    journal, files = Journal(tmp_path / "journal"), sorted(map(str, tmp_path.glob("*.py")))
    check.run_checks([journal], os.environ | {"PYTHONPATH": str(ROOT)}, files, 1, time.monotonic() + 300)
    assert [entry["status"] for entry in journal.read().values()] == ["failed", "failed", "passed"]


def test_a_model_that_misses_its_fast_path_fails_and_still_shows_its_figures(tmp_path, monkeypatch, capsys):
    result = {"layers": 4, "tokens_per_second": {"bf16 transformers": 40.0, "generate": 50.0}, "faults": ["no graph"]}
    monkeypatch.setattr(benchmark.decoding, "measure", lambda *arguments: result)
    journal = Journal(tmp_path / "journal")
    assert benchmark.run_cases(list(benchmark.DECODING)[:1], journal, "reference", None) == 1
    capsys.readouterr()
    assert not summarize("decoding", list(journal.read().values()))
    shown = capsys.readouterr().out
    assert "no graph" in shown and "50.0 in generate (1.25x), 40.0 in bf16 transformers" in shown


def test_a_missed_target_is_shown_but_is_no_failure(capsys):
    times = {"graph_us": {"qruntime": 30.0}, "eager_us": {"qruntime": 50.0}}
    entry = {
        "name": "case",
        "status": "passed",
        "speed_ups": {"peer": {"measured": 2.0, "target": 2.5, "in_graph": True}},
        **times,
    }
    assert summarize("benchmarks", [entry])
    assert "MISSED" in capsys.readouterr().out


def test_the_report_is_written_as_it_goes_and_outlasts_an_interrupt(tmp_path, monkeypatch):
    monkeypatch.setattr(check, "_SECONDS_BETWEEN_REPORTS", 0.01)
    path, found = tmp_path / "new" / "report.json", []
    with pytest.raises(KeyboardInterrupt), check.reporting(path, lambda: {"checks": found}):
        found.append("first")
        deadline = time.monotonic() + 60
        while json.loads(path.read_text()) != {"finished": False, "checks": ["first"]}:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        found.append("second")
        raise KeyboardInterrupt
    assert json.loads(path.read_text()) == {"finished": False, "checks": ["first", "second"]}
    with check.reporting(path, dict):
        pass
    assert json.loads(path.read_text()) == {"finished": True}


def test_a_peer_that_this_gpu_lacks_is_named_and_is_no_failure(monkeypatch):
    def lacking():
        raise RuntimeError("needs sm_89\nand more")

    monkeypatch.setattr(benchmark, "device_is_lost", lambda: False)
    monkeypatch.setattr(benchmark, "_can_be_captured", lambda call: False)
    monkeypatch.setattr(benchmark, "_time_in_turns", lambda calls, graph: dict.fromkeys(calls, 1.0))
    y = torch.ones(1, 4)
    peers = {"new": Peer(lacking), "wrong": Peer(lambda: lambda turn: -y), "waits": Peer(lambda: lambda turn: y)}
    result = benchmark.measure(Contest(lambda turn: y, peers, y, "kernel"))
    assert result["absent_peers"] == {"new": "needs sm_89", "wrong": "the result of wrong is off by 2"}
    assert result["speed_ups"] == {"waits": {"measured": 1.0, "target": None, "in_graph": False}}
