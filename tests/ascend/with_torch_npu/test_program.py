"""Whole models as programs of the vendor's operators, whose decode steps are replayed from stand-in graphs."""

import inspect
import json
import re
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import qruntime as qr
from benchmarks import decoding
from benchmarks.decoding import replays
from qruntime._cli.main import main
from qruntime._dispatch import registry, selection
from qruntime.testing import cases, check
from tests.ascend import vendor_models
from tests.ascend.lowering import lower, node_types
from tests.ascend.operators import Operators
from tests.cli.test_generate_and_chat import saved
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
from tests.cuda.stand_in_graphs import stand_in_graphs, traced_steps
from tests.optimize.families import CONFIGS

BF16, FP16 = torch.bfloat16, torch.float16
WITH_OPERATORS = {"attention", "rope", "norm", "add", "moe", "route", "activation"}
WIDE_HEADS = {"head_dim": 64}
full = pytest.mark.full


@pytest.fixture
def executor(backend, monkeypatch):
    """The backend is not forced, so each of its rules has its first trial."""
    monkeypatch.setattr(selection, "environment_choice", lambda: backend)
    registry._add_layouts(backend)
    vendor_models.calls.clear()
    with stand_in_graphs(), torch.no_grad():
        yield backend.executor


@pytest.mark.parametrize(
    ("family", "scheme", "dtype", "sizes", "left"),
    [
        ("qwen3", "w8a8", BF16, WIDE_HEADS, set()),
        ("qwen3_moe", "w4a16", BF16, {}, set()),
        ("qwen3_5", "w4a16", BF16, {}, {"rope", "activation"}),
        pytest.param("qwen3_moe", "w8a8", FP16, WIDE_HEADS, set(), marks=full),
        pytest.param("qwen2", "w4a8", BF16, {}, set(), marks=full),
        *(
            pytest.param(name, "w8a16", BF16, {}, WITH_OPERATORS, marks=full)
            for name in ("gemma4", "glm4_moe", "deepseek_v3", "gpt_oss", "qwen4_moe", "gpt2")
        ),
    ],
    ids=str,
)
def test_a_model_decodes_from_a_graph_as_on_the_cpu(executor, family, scheme, dtype, sizes, left):
    model, twin = on_both(family, scheme, dtype, "cpu", **sizes)
    ids, report = torch.randint(3, 96, (1, 24)), qr.optimize(model)
    assert (report.path, report.reason) == ("graph", "")
    with references_run() as slow_ops, replays() as replayed:
        assert_as_on_the_cpu(decoded(model, ids, 17), twin, ids)
    assert replayed and slow_ops & WITH_OPERATORS <= left and not executor.failures


def test_ragged_steps_share_a_graph_and_outlive_a_store_that_moves(executor):
    assert_ragged_steps_share_a_graph(*on_both("qwen3", "w8a16", BF16, "cpu"))


@pytest.mark.parametrize("family", ["qwen3", pytest.param("qwen3_5_moe", marks=full)])
def test_the_engine_batches_drafts_and_reuses_prefixes(executor, family):
    assert_the_engine_runs(*on_both(family, "w8a16", BF16, "cpu"))


@pytest.mark.parametrize("flags", [(), ("--cache-format", "int8")])
def test_the_commands_run_the_program_with_no_flag(executor, tmp_path, capsys, flags):
    with qr.use_backend("reference"):
        folder = saved(tmp_path, CONFIGS["qwen3"]())
    with replays() as replayed:
        words = [
            "--dtype",
            "bfloat16",
            "--prompt",
            "hello",
            "--max-new-tokens",
            "8",
            "--draft",
            "none",
            "--json",
            *flags,
        ]
        assert not main(["generate", folder, *words])
    result = json.loads(capsys.readouterr().out)
    assert (result["path"], result["reason"], result["new_tokens"]) == ("graph", "", 8) and replayed


@pytest.mark.parametrize("window", [12, 100])
def test_rows_that_outgrow_their_block_tables_and_leave_pages_behind(executor, window):
    """Sixteen rows of a draft claim more pages than the store has, so attention takes them in several calls."""
    model, twin = on_both("qwen3", "w8a16", BF16, "cpu", sliding_window=window)
    program, ids, found = program_of(model), torch.randint(3, 96, (530,)), []
    store = program.new_store()
    pasts = [store.empty]
    for piece in ids.split([506, *[1] * 8, 16]):
        logits, pasts = stepped(program, store, pasts, [piece])
        found += logits
    assert_as_on_the_cpu(torch.cat(found)[None], twin, ids[None])
    assert not executor.failures


def test_a_page_with_nan_does_not_spoil_the_next_sequence(executor):
    model, twin = on_both("qwen3", "w8a16", BF16, "cpu")
    program, ids = program_of(model), torch.randint(3, 96, (3,))
    stepped(program, store := program.new_store(), [store.empty], [ids])
    for memory in store.memories.values():
        memory.items[1] = torch.nan
    (found,), (past,) = stepped(program, store, [store.empty], [ids])
    assert set(past.tables) == {(1,)}
    assert_as_on_the_cpu(found[None], twin, ids[None])


def refuse(y):
    raise RuntimeError("call aclnnFusedInferAttentionScoreV3 failed")


@pytest.mark.parametrize(
    ("name", "fault", "verdict", "ops"),
    [
        ("paged_attention", refuse, r"raised RuntimeError \(call aclnn", {"attention", "rope"}),
        ("softmax_router", torch.zeros_like, "was 100% off", {"route"}),
    ],
)
def test_an_operator_that_fails_its_trial_gives_way_alone(executor, name, fault, verdict, ops):
    model, twin = on_both("qwen3_moe", "w8a16", BF16, "cpu")
    ids = torch.randint(3, 96, (1, 22))
    with with_broken_kernel(executor, name, fault), references_run() as slow_ops, replays() as replayed:
        with pytest.warns(qr.FallbackWarning, match=f"ascend.{name} {verdict}"):
            qr.optimize(model)
            found = decoded(model, ids, 17)
        assert name in qr.optimize(model).reason
    assert_as_on_the_cpu(found, twin, ids)
    assert replayed and slow_ops & WITH_OPERATORS >= ops and "moe" not in slow_ops


def test_programs_meet_the_contract(backend):
    outcomes = {case: check(case, backend) for case in cases() if case.program in ("norm", "route", "activation")}
    assert outcomes and {outcome.status for outcome in outcomes.values()} == {"passed"}, outcomes


@pytest.mark.parametrize("has_graphs", [True, False])
def test_the_decoding_benchmark_runs_and_demands_a_graph(executor, monkeypatch, has_graphs):
    if not has_graphs:
        monkeypatch.setattr("qruntime._program.device.decode.new_recorder", lambda device: None)
    real = decoding.SHAPES["Qwen3-30B-A3B"]
    sizes = dict(vocab_size=96, hidden_size=64, num_attention_heads=4, num_experts=8, moe_intermediate_size=64)
    result = decoding.measure(real._replace(most_layers=1, config=real.config | sizes), "w4a16", "cpu", tokens=6)
    assert list(result["tokens_per_second"]) == ["bf16 transformers", "generate", "the engine"]
    assert ["replayed 0 graphs" in fault for fault in result["faults"]] == ([] if has_graphs else [True, True])


def documented_counts():
    page = (Path(__file__).parents[3] / "docs" / "ascend.md").read_text()
    rows = re.findall(
        r"^\| `(\S+)` \| (\S+) \| (\d+) \| (\d+) \|$",
        page.partition("### Operators in a layer")[2].partition("\n#")[0],
        re.M,
    )
    assert len(rows) >= 4
    return [(format, None if inputs == "float" else inputs.strip("`"), *map(int, n)) for format, inputs, *n in rows]


@pytest.mark.parametrize(("format", "input_format", "dense", "experts"), documented_counts())
def test_a_decode_step_takes_the_documented_operators_and_the_same_at_every_position(
    executor, monkeypatch, format, input_format, dense, experts
):
    """A layer's operators, torch's own among them, are those that a second layer adds."""
    monkeypatch.setenv("QRUNTIME_FIRST_RUN_CHECK", "0")
    found = []
    for layers, dense_layers in ((1, [0]), (2, [0, 1]), (2, [0])):
        sizes = dict(num_hidden_layers=layers, mlp_only_layers=dense_layers, hidden_size=256, moe_intermediate_size=256)
        program = program_of(on_both("qwen3_moe", format, BF16, "cpu", input_format, **WIDE_HEADS, **sizes)[0])
        store = program.new_store()
        store.reserve(lambda window: 16)
        with traced_steps() as traces:
            for past in (0, 5, 300):
                stepped(program, store, [store.blank(past, 0)], [torch.tensor([7])])
        assert traces[1] == traces[2]
        found.append([name for name, *_ in traces[1]])
    assert [len(names) - len(found[0]) for names in found[1:]] == [dense, experts], found[1:]


def test_no_step_takes_the_ai_cpu_or_waits(executor, monkeypatch):
    monkeypatch.setenv("QRUNTIME_FIRST_RUN_CHECK", "0")
    program = program_of(on_both("qwen3_moe", "w8a8", BF16, "cpu", sliding_window=12)[0])
    with Operators() as operators:
        stepped(program, store := program.new_store(), [store.empty], [torch.tensor([7])])
    assert "npu_fused_infer_attention_score" in operators.names and operators.slow == []


class VendorCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.last = {}

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        result = op(*arguments, **(options or {}))
        self.last[op.overloadpacket.__name__] = op, arguments, options or {}, result
        return result


NODES = {
    "npu_rms_norm": "RmsNorm",
    "npu_add_rms_norm": "AddRmsNorm",
    "npu_add_rms_norm_dynamic_quant": "AddRmsNormDynamicQuant",
    "npu_rotary_mul": "RotaryMul",
    "npu_apply_rotary_pos_emb": "ApplyRotaryPosEmb",
    "npu_scatter_pa_kv_cache": "ScatterPaKvCache",
    "npu_fused_infer_attention_score": "FusedInferAttentionScore",
    "npu_moe_gating_top_k_softmax_v2": None,  # torchair's converter raises for any call. Programs do not go through GE.
    "npu_moe_gating_top_k": "MoeGatingTopK",
}


def test_each_call_passes_the_vendors_meta_function_and_converter(executor):
    """And its first trial, in which each router has to choose among the experts."""
    seen, routing = VendorCalls(), dict(num_experts_per_tok=2, n_group=2, topk_group=1, norm_topk_prob=True)
    for family, sizes in (("qwen3_moe", routing), ("qwen3", WIDE_HEADS), ("glm4_moe", routing)):
        program = program_of(on_both(family, "w8a8", BF16, "cpu", **sizes)[0])
        with seen:
            stepped(program, store := program.new_store(), [store.empty], [torch.tensor([7, 8])])
    for name, node in NODES.items():
        op, *given, result = seen.last[name]
        arguments, options = tree_map_only(torch.Tensor, lambda x: torch.empty_like(x, device="meta"), given)
        for ours, vendors in zip(tree_leaves(result), tree_leaves(op(*arguments, **options)), strict=True):
            if ours is not None and ours.numel():
                assert (ours.shape, ours.dtype) == (vendors.shape, vendors.dtype), name
        if node:
            assert node in node_types(lower(lambda *x, op=op, options=options: op(*x, **options), *arguments)), name


def test_the_vendors_graphs_have_what_the_stand_ins_have():
    assert {"pool", "capture_error_mode"} <= inspect.signature(torch.npu.NPUGraph.capture_begin).parameters.keys()
    names = ("graph_pool_handle", "Stream", "stream", "current_stream", "device", "is_current_stream_capturing")
    assert all(callable(getattr(torch.npu, name)) for name in (*names, "mem_get_info", "empty_cache"))
    assert callable(torch.npu.NPUGraph.capture_end) and callable(torch.npu.NPUGraph.replay)
