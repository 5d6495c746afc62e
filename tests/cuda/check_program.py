"""Whole models as programs of the real kernels, with captured decode steps: interpreted, or on the GPU."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import qruntime as qr
from benchmarks.gpu.device import DEVICE, INTERPRETED, no_host_sync
from qruntime._dispatch import selection
from qruntime._program import Span
from qruntime._program.device import first_contact, references
from qruntime.testing import Case, check
from tests.cuda.device_models import assert_as_on_the_cpu, decoded, on_both, references_run, replays, with_broken_kernel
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
        graphs = stand_in_graphs(InterpretedFunction)
    executor = selection.backend_for(torch.empty(1, device=DEVICE).device).executor
    monkeypatch.setattr(executor, "first_contact", first_contact.FirstContact("cuda"))
    with graphs, torch.no_grad():
        yield executor


@pytest.fixture
def without_trials(monkeypatch):
    """They double the interpreter's work."""
    if INTERPRETED:
        monkeypatch.setenv("QRUNTIME_FIRST_RUN_CHECK", "0")


def program_of(model):
    """With no self-check, which costs the interpreter five steps."""
    from qruntime._families import family_of
    from qruntime._optimize.language_model import LanguageModel

    return LanguageModel(model, family_of(model))


def stepped(program, store, pasts, pieces):
    """One ragged step. Gives each sequence's logits, and its new past."""
    positions = [torch.arange(past.length, past.length + len(ids)) for past, ids in zip(pasts, pieces, strict=True)]
    inputs = {
        "input_ids": torch.cat(pieces)[:, None],
        "positions": torch.cat(positions)[:, None].repeat(1, program.axes),
    }
    spans = [Span(past, len(ids), len(ids)) for past, ids in zip(pasts, pieces, strict=True)]
    outputs, pasts = program.run(store, spans, {name: x.to(DEVICE) for name, x in inputs.items()})
    return outputs["result"].cpu().split([len(ids) for ids in pieces]), pasts


@pytest.mark.parametrize(
    ("family", "scheme", "dtype"),
    [
        ("qwen3", "w4a8", BF16),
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
    model, twin = on_both(family, scheme, dtype, DEVICE)
    ids, report = torch.randint(3, 96, (1, 21)), qr.optimize(model)
    assert (report.path, report.reason) == ("graph", "")
    with references_run() as slow_ops, replays() as replayed:
        assert_as_on_the_cpu(decoded(model, ids, 17), twin, ids)
    assert len(replayed) == 2 and len(set(replayed)) == 1  # One replay checks the capture, and one is the last step.
    assert not slow_ops & WITH_KERNELS


@pytest.mark.full
@pytest.mark.parametrize(
    "family", ["gpt2", "phi3", "gpt_oss", "gemma4", "deepseek_v3", "nemotron_h", "olmoe", "laguna"]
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
    """As an engine runs them: a prefill beside decoding rows, drafts, and sequences that sit a step out."""
    model, twin = on_both(family, "w4a16", FP32, DEVICE)
    program, ids = program_of(model), torch.randint(3, 96, (3, 80))
    store, found = program.new_store(), [[], [], []]
    pasts, steps = [store.empty] * 3, [(62, 2, 0), (1, 1, 18), (1, 1, 1), (2, 1, 1), (1, 0, 2), (0, 4, 0), (1, 1, 1)]
    with replays() as replayed:
        for index, counts in enumerate([*steps, (1, 2, 1), (1, 1, 1)]):
            if index == len(steps):
                assert len(replayed) == 3 and len(set(replayed)) == 1
                store.reserve(lambda window: 4096, 64)
            pieces = [row[past.length :][:count] for row, past, count in zip(ids, pasts, counts, strict=True)]
            logits, pasts = stepped(program, store, pasts, pieces)
            found = [[*old, new] for old, new in zip(found, logits, strict=True)]
    assert len(set(replayed)) == 2
    for row, logits, past in zip(ids, found, pasts, strict=True):
        assert_as_on_the_cpu(torch.cat(logits)[None], twin, row[None, : past.length])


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
    model, twin = on_both("qwen3_moe", "w4a16", FP32, DEVICE)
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
    model, twin = on_both("qwen3_moe", "w4a16", FP32, DEVICE)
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


# A case's name seeds its op's options, such as a window, sinks or groups of experts.
OPS = [
    op_case("attention", 70, out_dtype=FP16, n=37, marks=slow),
    op_case("attention", 66, out_dtype=torch.int8, n=38),
    op_case("attention", 17, out_dtype=FP32, n=39, marks=slow),
    *(op_case(op, 2) for op in ("route", "causal_conv1d", "recurrence")),
    *(op_case(op, 3, marks=slow) for op in ("route", "causal_conv1d", "recurrence")),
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
