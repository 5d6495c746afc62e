"""Threads, forked workers and spawned workers all get the bits that one thread gets."""

import functools
import multiprocessing
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import qruntime as qr
from qruntime._dispatch import registry

PATIENCE = 240
forks = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(autouse=True)
def _two_threads():
    """So that there is a pool of threads to fight over, and to lose in a fork."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def make_calls():
    """Large enough to run in parallel, and of several sizes, so that shared scratch memory would show."""
    w, codes = torch.randn(512, 1024), torch.randint(-128, 128, (4, 1024, 256), dtype=torch.int8)
    gate_up, down = qr.quantize(w.view(4, 128, 1024), "uint4-g64"), qr.quantize(w[:256].view(4, 1024, 64), "int8")
    calls = []
    for rows, format, inputs in ((1, "uint4-g64", "int8-g64"), (40, "int8", "int8"), (9, "int3-g32", None)):
        x, q, ends = torch.randn(rows, 1024), qr.quantize(w, format), torch.tensor([0, rows // 2, rows // 2, rows])
        calls += [
            functools.partial(qr.linear, x, q, input_format=inputs),
            functools.partial(qr.grouped_gemm, x, gate_up, group_list=ends, input_format=inputs),
            functools.partial(qr.moe, x, gate_up, down, torch.randint(4, (rows, 2)), x[:, :2], input_format=inputs),
            functools.partial(qr.quant_gmm, x.to(torch.int8), codes, torch.full((4, 256), 0.01), group_list=ends),
            functools.partial(qr.quantize, w, format),
            functools.partial(qr.dequantize, q),
        ]
    return calls


def same(a, b):
    return type(a) is type(b) and torch.equal(a, b)


def test_threads_that_start_together():
    calls, barrier, interval = make_calls(), threading.Barrier(4), sys.getswitchinterval()

    def work(first):
        barrier.wait()
        return {index % len(calls): calls[index % len(calls)]() for index in range(first, first + 2 * len(calls))}

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(work, (0, 0, 5, 11)))
    finally:
        sys.setswitchinterval(interval)
    for index, call in enumerate(calls):
        expected = call()
        assert all(same(result[index], expected) for result in results), call.func.__name__


def in_forked_child(function):
    child = multiprocessing.get_context("fork").Process(target=function, daemon=True)
    child.start()
    child.join(PATIENCE)
    if child.is_alive():
        child.kill()
        pytest.fail("the forked child hangs")
    assert child.exitcode == 0


@forks
def test_a_child_forked_after_the_threads_have_run():
    """torch's own parallel loops hang in such a child, so the results are compared by NumPy."""
    calls = [call for call in make_calls() if call.func is not qr.quantize]
    expected = [call().numpy() for call in calls]

    def compare():
        assert all((call().numpy() == result).all() for call, result in zip(calls, expected, strict=True))

    in_forked_child(compare)


@forks
def test_a_child_forked_while_another_thread_loads_the_plugins(monkeypatch):
    monkeypatch.setattr(registry._discovery, "backends", None)
    with ThreadPoolExecutor(1) as loader:
        loader.submit(registry._discovery.lock.acquire).result()
        try:
            in_forked_child(qr.list_backends)
        finally:
            loader.submit(registry._discovery.lock.release).result()


@forks
def test_data_loader_workers_run_ops_and_return_qtensors():
    calls = make_calls()[:6]
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": PATIENCE}
    expected = [call() for call in calls]
    found = list(DataLoader(calls, batch_size=None, collate_fn=lambda call: call(), **options))
    assert len(found) == len(expected) and all(map(same, found, expected))


def test_a_spawned_worker_takes_and_returns_qtensors():
    calls = make_calls()[:6]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for call in calls:
            assert same(pool.submit(call).result(PATIENCE), call()), call.func.__name__
