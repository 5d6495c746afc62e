"""A file of results that survives a crash, so that a new process can go on where the last one stopped.

As a pytest plugin (`-p benchmarks.gpu.journal --journal FILE --shard I/N`) it does that for a share of the tests.
"""

import faulthandler
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

DEVICE_LOST = 77
"""The exit status of a process that cannot use the GPU any more."""


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path

    def write(self, name: str, status: str, **details: Any) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps({"name": name, "status": status, **details}) + "\n")

    def read(self) -> dict[str, dict[str, Any]]:
        """The last word on each name."""
        lines = self.path.read_text().split("\n")[:-1] if self.path.exists() else []
        return {entry["name"]: entry for entry in map(json.loads, lines)}

    def claim(self, names: list[str]) -> list[str]:
        """The names that no earlier process has started."""
        known = self.read()
        for name in names:
            if name not in known:
                self.write(name, "not run")
        return [name for name in names if name not in known or known[name]["status"] == "not run"]

    def start(self, name: str) -> None:
        self.write(name, "failed", detail="it had not ended: the process died or ran out of time here")


class _Recorder:
    def __init__(self, journal: Journal, shard: str, seconds_each: float) -> None:
        self.journal, self.seconds_each = journal, seconds_each
        self.index, self.count = map(int, shard.split("/"))
        self.reports: list[pytest.TestReport] = []

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        names = set(self.journal.claim([item.nodeid for item in items[self.index :: self.count]]))
        items[:] = [item for item in items if item.nodeid in names]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed and self.index == 0:
            self.journal.write(report.nodeid, report.outcome, detail=report.longreprtext[-3000:])

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.reports.append(report)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Iterator[None]:
        from benchmarks.gpu.device import device_is_lost  # Only the workers load torch.

        self.journal.start(item.nodeid)
        self.reports.clear()
        # It ends the process even while that waits for a kernel that never returns.
        faulthandler.dump_traceback_later(self.seconds_each, exit=True, file=sys.__stderr__ or sys.stderr)
        result = yield
        faulthandler.cancel_dump_traceback_later()
        worst = min(self.reports, key=lambda report: ("failed", "skipped", "passed").index(report.outcome))
        self.journal.write(item.nodeid, worst.outcome, detail=worst.longreprtext[-3000:])
        if worst.failed and device_is_lost():
            pytest.exit("the GPU is lost to this process", DEVICE_LOST)
        return result


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--journal", type=Path, help="append each test's result to this file, and skip those in it")
    parser.addoption("--shard", default="0/1", help="I/N: run every Nth test from the Ith")
    parser.addoption("--seconds-each", type=float, default=3600, help="end the process if a test takes longer")


def pytest_configure(config: pytest.Config) -> None:
    path, shard, seconds = map(config.getoption, ("--journal", "--shard", "--seconds-each"))
    config.pluginmanager.register(_Recorder(Journal(path), shard, seconds))
