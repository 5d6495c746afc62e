"""Whole models as programs of the real kernels, with captured decode steps: interpreted, or on the GPU."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import qruntime as qr
from benchmarks.decoding import replays
from benchmarks.gpu.device import DEVICE, INTERPRETED, no_host_sync
from qruntime._dispatch import registry, selection
from qruntime._program import FUNCTIONS, Span
from qruntime._program.device import first_contact, references
from qruntime.testing import Case, check
from qruntime_cuda.program import operands
from tests.cuda.device_models import (
    assert_as_on_the_cpu,
    assert_ragged_steps_share_a_graph,
    assert_the_engine_runs,
    decoded,
    on_both,
    program_of,
    references_run,
    stepped,
    with_broken_kernel,
)
from tests.cuda.machine import backend
from tests.cuda.stand_in_graphs import stand_in_graphs

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
WITH_KERNELS = {"attention", "rope", "norm", "add", "moe", "route", "causal_conv1d", "recurrence"}
slow = [pytest.mark.full] if INTERPRETED else []


@pytest.fixture
def executor(monkeypatch):
    """The backend is not forced, so each kernel has its first trial. In a rehearsal, graphs are stand-ins."""
    graphs = contextlib.nullcontext()
    if INTERPRETED:
        from triton.runtime.interpreter import InterpretedFunction

        monkeypatch.setattr(selection, "environment_choice", backend)
        registry._add_layouts(backend())
        graphs = stand_in_graphs(InterpretedFunction)
    executor = selection.backend_for(torch.empty(1, device=DEVICE).device).executor
    monkeypatch.setattr(executor, "first_contact", first_contact.FirstContact("cuda"))
    with graphs, torch.no_grad():
        yield executor


@pytest.fixture
def without_trials(monkeypatch):
    """They double the interpreter's work, and the self-check of `optimize` doubles it again."""
    if INTERPRETED:
        monkeypatch.setattr("qruntime._optimize.program_forward.check_language_model", lambda module, calls: set())
        monkeypatch.setenv("QRUNTIME_FIRST_RUN_CHECK", "0")


@pytest.mark.parametrize(
    ("family", "scheme", "dtype"),
    [
        ("qwen3", "w4a8", BF16),
        *(pytest.param(name, "w4a16", BF16, marks=slow) for name in ("qwen3", "qwen3_moe")),
        ("qwen3_moe", "w4a16", FP32),
        ("qwen3_5", "w4a16", FP32),
        pytest.param("qwen3_5_moe", "w4a16", FP32, marks=slow),
        pytest.param("qwen3_5", "w4a8", BF16, marks=slow),
        pytest.param("llama", "w8a8-fp8", BF16, marks=slow),
        pytest.param("gemma3", "w8a8", FP16, marks=slow),
        *(pytest.param(name, "w8a16", FP32, marks=slow) for name in ("granite4", "lfm2_moe", "gemma4_moe")),
    ],
    ids=str,
)
def test_a_model_decodes_from_a_graph_as_on_the_cpu(executor, without_trials, family, scheme, dtype):
    sizes = {"linear_value_head_dim": 32} if "qwen3_5" in family else {}  # Its norm's kernel takes powers of two.
    model, twin = on_both(family, scheme, dtype, DEVICE, **sizes)
    ids, report = torch.randint(3, 96, (1, 21)), qr.optimize(model)
    assert (report.path, report.reason) == ("graph", "")
    with references_run() as slow_ops, replays() as replayed:
        assert_as_on_the_cpu(decoded(model, ids, 17), twin, ids)
    assert len(replayed) == 2 and len(set(replayed)) == 1  # One replay checks the capture, and one is the last step.
    assert not slow_ops & WITH_KERNELS


@pytest.mark.parametrize(
    "family",
    [
        *(pytest.param(name, marks=slow) for name in ("qwen4_moe", "gpt_oss", "deepseek_v3")),
        *(pytest.param(name, marks=pytest.mark.full) for name in ("gpt2", "phi3", "gemma4", "nemotron_h", "olmoe")),
    ],
)
def test_families_with_ops_that_have_no_kernel(executor, family):
    model, twin = on_both(family, "w4a16", FP32, DEVICE)
    ids, report = torch.randint(3, 96, (1, 22)), qr.optimize(model)
    assert (report.path, report.reason) == ("graph", "")
    with replays() as replayed:
        assert_as_on_the_cpu(decoded(model, ids, 17), twin, ids)
    assert replayed


@pytest.mark.parametrize("family", [pytest.param(name, marks=slow) for name in ("qwen3", "qwen3_5_moe")])
def test_ragged_steps_share_a_graph_and_outlive_a_store_that_moves(executor, without_trials, family):
    assert_ragged_steps_share_a_graph(*on_both(family, "w4a16", FP32, DEVICE))


@pytest.mark.parametrize("family", [pytest.param(name, marks=slow) for name in ("qwen3", "qwen3_5_moe")])
def test_the_engine_batches_drafts_and_reuses_prefixes(executor, without_trials, family):
    assert_the_engine_runs(*on_both(family, "w4a16", FP32, DEVICE))


@pytest.mark.parametrize("family", [pytest.param("qwen3_5_moe", marks=slow)])
def test_later_calls_from_other_threads_take_the_same_graph_and_memory(executor, without_trials, family):
    model, _ = on_both(family, "w4a16", BF16, DEVICE)
    ids, sizes = torch.randint(3, 96, (1, 21)), set()
    qr.optimize(model)
    with replays() as replayed, ThreadPoolExecutor(2) as pool:
        expected = decoded(model, ids, 17)
        for _ in range(1 if INTERPRETED else 20):
            for found in pool.map(lambda _: decoded(model, ids, 17), range(1 if INTERPRETED else 4)):
                assert torch.equal(found, expected)
            sizes.add(sum(x.tensor.nbytes for store in executor._stores.values() for x in store.memories.values()))
    assert len(set(replayed)) == 1 and len(replayed) >= 6 and len(sizes) <= 2
    assert not any(store.bytes_in_use() for store in executor._stores.values())


@pytest.mark.skipif(INTERPRETED, reason="a stand-in graph refuses a wait as it records")
def test_a_replayed_step_does_not_wait_for_the_device(executor):
    program = program_of(on_both("qwen3_5_moe", "w4a8", BF16, DEVICE)[0])
    store, ones = program.new_store(), torch.ones(1, program.axes, dtype=torch.int64, device=DEVICE)
    pasts = [store.empty]
    for index in range(8):
        with no_host_sync() if index > 3 else contextlib.nullcontext():
            _, pasts = program.run(store, [Span(pasts[0], 1)], {"input_ids": ones[:, :1], "positions": ones * index})


@pytest.mark.filterwarnings("ignore:.* is running on the slow reference backend. cpu")  # `gpu-check` builds no C++.
def test_experts_on_the_cpu_run_between_graphs_with_one_transfer_each_way(executor, without_trials, monkeypatch):
    model, twin = on_both("qwen3_moe", "w4a16", FP32, DEVICE, num_hidden_layers=1, mlp_only_layers=[])
    program, ids, transfers = program_of(qr.offload_experts(model)), torch.randint(3, 96, (4,)), []
    for name in ("to_host", "staged"):
        real = getattr(references, name)
        monkeypatch.setattr(references, name, lambda *given, real=real: transfers.append(real.__name__) or real(*given))
    store, found = program.new_store(), []
    pasts = [store.empty]
    with replays() as replayed:
        for token in ids.split(1):
            transfers.clear()
            logits, pasts = stepped(program, store, pasts, [token])
            found += logits
    assert transfers == ["to_host", "staged"] and len(replayed) == 4 and len(set(replayed)) == 2
    assert_as_on_the_cpu(torch.cat(found)[None], twin, ids[None])


def refuse(y):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize(
    ("name", "fault", "verdict", "ops"),
    [
        ("triton_attention", refuse, r"raised RuntimeError \(no kernel image", {"attention", "rope", "norm"}),
        pytest.param("triton_moe", torch.neg, "was 200% off", {"moe"}, marks=slow),
    ],
)
def test_a_kernel_that_fails_its_trial_gives_way_alone(executor, name, fault, verdict, ops):
    model, twin = on_both("qwen3_moe", "w4a16", FP32, DEVICE, num_hidden_layers=1, mlp_only_layers=[])
    ids = torch.randint(3, 96, (1, 2))
    with with_broken_kernel(executor, name, fault), references_run() as slow_ops:
        program = program_of(model)
        with pytest.warns(qr.FallbackWarning, match=f"cuda.{name} {verdict}"):
            (found,), _ = stepped(program, store := program.new_store(), [store.empty], [ids[0]])
    assert_as_on_the_cpu(found[None], twin, ids)
    assert slow_ops & WITH_KERNELS == ops and [name in each for each in executor.failures] == [True]


def op_case(program, rows=3, format="int8", input_format=None, n=37, k=203, marks=(), **options):
    case = Case("program", format, rows, n, k, BF16, input_format, program=program, **options)
    return pytest.param(case, marks=marks, id=str(case))


# A case's name seeds its op's options. Each n was chosen for the options that its comment gives.
OPS = [
    op_case("attention", 66, out_dtype=torch.int8, n=4),  # A short window, and sinks.
    op_case("attention", 66, out_dtype=torch.int8, n=3, marks=slow),  # Keys wider than values, and a shared cache.
    op_case("attention", 70, out_dtype=FP16, n=10, marks=slow),  # Heads of 24, and a window wider than a page.
    op_case("attention", 17, out_dtype=FP32, n=9, marks=slow),  # Sinks, with no window.
    op_case("route", 2, n=1),  # Sigmoid scores, a bias, and the best two of four groups.
    op_case("route", 2, n=6),  # A softmax that is renormalized, and the experts' scales.
    op_case("causal_conv1d", 2, n=3),  # Two blocks of columns, a bias and SiLU.
    op_case("recurrence", 2, n=1),  # The delta rule, with keys of 7.
    op_case("recurrence", 2, n=6, marks=slow),  # Mamba-2.
    op_case("norm", 2, k=256),
    *(op_case("activation", 1, activation=name) for name in ("relu2", "sigmoid", "softplus", "tanh")),
    op_case("add"),
    op_case("linear", 17, "uint4-g64", "int8-g64", k=1088, marks=slow),
    op_case("linear", 2, "int8", "int8"),
    op_case("linear", 2, "nf4", "fp8-g32", marks=slow),
]


@pytest.mark.parametrize("case", OPS)
def test_an_ops_kernel(case):
    with references_run() as slow_ops:
        outcome = check(case, backend())
    assert outcome.status == "passed", outcome.detail
    assert case.program not in slow_ops


@pytest.mark.parametrize(
    "case",
    [
        op_case("select_blocks", 9),
        op_case("dot"),
        *(op_case("activation", 1, activation=name) for name in sorted(FUNCTIONS.keys() - operands.FUNCTIONS)),
    ],
)
def test_what_no_kernel_implements_is_left_to_its_reference(case):
    with references_run() as slow_ops:
        outcome = check(case, backend())
    assert outcome.status == "passed", outcome.detail
    assert slow_ops >= ({"select_blocks", "attention"} if case.program == "select_blocks" else {case.program})
