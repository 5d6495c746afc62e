"""Threads, forks, and how the backend starts."""

import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import qruntime as qr
import qruntime_cpu
from qruntime.backend import Unavailable


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize(("format", "input_format"), [("uint4-g64", "int8-g64"), ("int4-g128", None), ("int8", "int8")])
@pytest.mark.parametrize("rows", [1, 7, 330])
def test_any_number_of_threads_gives_the_same_bits(backend, set_threads, format, input_format, rows):
    gate_up, down = qr.quantize(torch.randn(4, 200, 330), format), qr.quantize(torch.randn(4, 330, 100), format)
    x, w = torch.randn(rows, 330), qr.quantize(torch.randn(500, 330), format)
    weights, ids = torch.rand(rows, 4).topk(3)
    results = []
    for threads in (1, 2, 5):
        set_threads(threads)
        with qr.use_backend(backend):
            dense = qr.linear(x, w, input_format=input_format)
            results.append(torch.cat([dense, qr.moe(x, gate_up, down, ids, weights, input_format=input_format)], 1))
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


def test_concurrent_calls_do_not_disturb_each_other(set_threads):
    set_threads(2)
    w, inputs = qr.quantize(torch.randn(512, 512), "uint4-g64"), [torch.randn(1 + i % 20, 512) for i in range(100)]

    def product(x):
        with qr.use_backend("cpu"):
            return qr.linear(x, w, input_format="int8-g64")

    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, list(pool.map(product, inputs)), map(product, inputs)))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_threads_that_it_lost(set_threads):
    set_threads(2)
    x, w = torch.randn(8, 1024), qr.quantize(torch.randn(1024, 1024), "int4-g128")
    expected = qr.linear(x, w).tolist()
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(qr.linear(x, w).tolist() != expected))
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0


def test_the_variable_caps_the_instruction_set(monkeypatch):
    monkeypatch.setenv("QRUNTIME_CPU_ISA", "Scalar")
    assert qruntime_cpu.qruntime_backend().note == "scalar"


def test_an_unknown_instruction_set_is_named_with_the_known_ones(monkeypatch):
    monkeypatch.setenv("QRUNTIME_CPU_ISA", "avx9")
    answer = qruntime_cpu.qruntime_backend()
    assert isinstance(answer, Unavailable)
    assert "'avx9'" in answer.reason and "avx512vnni" in answer.reason


def test_a_missing_extension_says_what_was_lost(monkeypatch):
    monkeypatch.delitem(sys.modules, "qruntime_cpu.backend")
    monkeypatch.delattr(qruntime_cpu, "_native")
    monkeypatch.setitem(sys.modules, "qruntime_cpu._native", None)
    answer = qruntime_cpu.qruntime_backend()
    assert isinstance(answer, Unavailable)
    assert "slower reference" in answer.reason and "compiler" in answer.reason
