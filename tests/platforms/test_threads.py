"""The kernels reach torch's threads on every system, through either interface."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as tf

import qruntime as qr
from qruntime_cpu import threads

INTERFACES = {"torch": threads.use_torch_interface, "openmp": threads.use_openmp}


@pytest.fixture(params=INTERFACES)
def connect(request):
    if request.param == "torch" and torch.__version__ < "2.10":
        pytest.skip("torch has had this interface since 2.10")
    before = torch.get_num_threads()
    threads.borrow_torch_threads()
    torch.set_num_threads(2)
    yield lambda *limit: INTERFACES[request.param](threads.torch_libraries(), *limit)
    torch.set_num_threads(before)
    threads.borrow_torch_threads.__wrapped__()


def matmul():
    x, w = torch.randn(64, 1024), qr.quantize(torch.randn(1024, 1024), "int4-g128")
    return lambda: qr.linear(x, w)


def share_of_other_threads(work):
    """Of the processor time that it takes. Other load on the machine stretches the clock, but not this."""
    work()
    time.sleep(0.3)  # Until idle workers have stopped spinning.
    process, own = time.process_time(), time.thread_time()
    while time.process_time() - process < 0.3:
        work()
    return 1 - (time.thread_time() - own) / (time.process_time() - process)


def test_other_threads_take_part_unless_there_is_a_limit(connect):
    work = matmul()
    assert connect()
    assert any(share_of_other_threads(work) > 0.25 for _ in range(10))
    assert connect(1)
    assert any(share_of_other_threads(work) < 0.1 for _ in range(10))


def test_matmuls_and_optimized_models_give_the_bits_of_one_thread(connect):
    sizes = dict(vocab_size=256, hidden_size=256, intermediate_size=512, num_attention_heads=4, num_hidden_layers=1)
    model, ids, work = tf.LlamaForCausalLM(tf.LlamaConfig(**sizes)).eval(), torch.randint(256, (1, 30)), matmul()
    qr.quantize_model(model, "w8a8")
    assert connect() and qr.optimize(model).path == "native"

    @torch.no_grad()
    def results(count):
        torch.set_num_threads(count)
        return torch.cat([work().flatten(), model(ids).logits.flatten()])

    with ThreadPoolExecutor(1) as other_thread:
        found = [results(2), results(5), other_thread.submit(results, 3).result()]
    assert all(torch.equal(result, results(1)) for result in found)


def test_a_torch_without_either_interface_is_noticed():
    assert not threads.use_torch_interface([]) and not threads.use_openmp([])


@pytest.mark.parametrize(
    ("levels", "expected"),
    [({"Performance": 8, "Efficiency": 2}, 8), ({"Super": 6, "Performance": 12}, 18), ({"Standard": 3}, 3), ({}, 0)],
)
def test_a_mac_leaves_out_its_efficiency_cores(monkeypatch, levels, expected):
    values = {"hw.nperflevels": len(levels).to_bytes(4, "little")} if levels else {}
    for level, (name, cores) in enumerate(levels.items()):
        values[f"hw.perflevel{level}.name"] = f"{name}\0".encode()
        values[f"hw.perflevel{level}.logicalcpu"] = cores.to_bytes(4, "little")
    monkeypatch.setattr(threads, "_sysctl", lambda name: values.get(name, b""))
    assert threads.performance_cores() == expected
