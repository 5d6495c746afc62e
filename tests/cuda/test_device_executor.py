"""What the device executor owes torch's graphs and attention. Needs neither Triton nor a GPU."""

import contextlib
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import qruntime as qr
from qruntime._cli.main import main
from qruntime._program import TOKENS, AddOp, AttentionOp, Batch, KVCache, Node, Program, Span, Value, attention
from qruntime._program.device import DeviceExecutor, decode, graphs
from qruntime._program.device.attention import without_cudnn
from qruntime._program.device.first_contact import FirstContact
from tests.cuda.stand_in_graphs import stand_in_graphs

CPU, CACHE = torch.device("cpu"), KVCache(0, 1, 4, 4)


@pytest.fixture(autouse=True)
def _with_cudnn():
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(True)
    yield
    torch.backends.cuda.enable_cudnn_sdp(was_enabled)


@pytest.fixture
def attention_calls(monkeypatch):
    """For each call of torch's attention: its number of scores, and whether cuDNN could have run it."""
    calls, real = [], F.scaled_dot_product_attention

    def watched(q, k, *others, **options):
        calls.append((q.shape[:-1].numel() * k.shape[-2], torch.backends.cuda.cudnn_sdp_enabled()))
        return real(q, k, *others, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", watched)
    return calls


def stepper(executor):
    """A new program on the executor's one store. Each of its steps starts a sequence, which keeps its page."""
    x, store, pasts = Value(4), executor.new_store({CACHE: torch.float32}, CPU), []
    first = Node.of(AttentionOp(x, x, x, 1, 1, 0.5, CACHE))
    last = Node.of(AddOp(x, first.outputs[0]))
    run = executor.bind(Program({"x": x}, (first, last), {"y": last.outputs[0]}, (CACHE,)))

    def step():
        batch, new = store.plan([Span(store.empty, 1)])
        pasts.extend(new)
        torch.testing.assert_close(run({"x": (row := torch.randn(1, 4))}, batch)["y"], 2 * row)

    return step


def test_two_programs_on_one_store_keep_their_graphs():
    executor = DeviceExecutor("test", [])
    steps = stepper(executor), stepper(executor)
    with stand_in_graphs() as made:
        for step in steps * 8:
            step()
    assert [graph.replays for graph in made] == [6, 6]


def test_an_interrupted_first_capture_leaves_no_pool_behind(monkeypatch):
    step = stepper(DeviceExecutor("test", []))
    monkeypatch.setattr(decode, "new_recorder", new_recorder := mock.Mock(wraps=graphs.new_recorder))
    with stand_in_graphs() as made:
        step(), step()
        with mock.patch.object(decode, "distance", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
            step()
        step(), step()
    assert new_recorder.call_count == 2 and made[-1].replays == 2


class Generator:
    def __init__(self, state):
        self.state = state

    def graphsafe_get_state(self):
        return Generator(self.state)

    def graphsafe_set_state(self, other):
        self.state = other.state

    def clone_state(self):
        return Generator(dict(self.state))


def test_a_capture_has_the_cached_memory_and_leaves_the_generator_free(monkeypatch):
    """As in torch 2.11, a capture marks the default generator's state, and one that fails leaves the mark."""
    own, events = {"is_capturing": False}, []
    generator = Generator(own)

    def capture_begin(**options):
        events.append("begin")
        generator.state["is_capturing"] = True

    graph = SimpleNamespace(capture_begin=capture_begin, capture_end=mock.Mock(side_effect=RuntimeError("invalid")))
    module = mock.MagicMock(default_generators=[None, generator], current_device=lambda: 1, CUDAGraph=lambda: graph)
    module.empty_cache, module.stream = lambda: events.append("empty"), contextlib.nullcontext
    with mock.patch.object(torch, "cuda", module), pytest.raises(RuntimeError, match="invalid"):
        graphs.new_recorder(torch.device("cuda", 1))(lambda: events.append(dict(generator.state)))
    assert events == ["empty", "begin", {"is_capturing": False}]
    assert generator.state is own and not own["is_capturing"]


def test_attention_with_no_kernel_does_without_cudnn(attention_calls):
    stepper(DeviceExecutor("test", []))()
    assert attention_calls == [(1, False)] and torch.backends.cuda.cudnn_sdp_enabled()


def test_threads_leave_cudnn_as_they_found_it():
    has_entered, has_left, seen = threading.Event(), threading.Event(), []

    def other():
        with without_cudnn():
            has_entered.set()
            has_left.wait()
            seen.append(torch.backends.cuda.cudnn_sdp_enabled())

    with without_cudnn():
        (thread := threading.Thread(target=other)).start()
        has_entered.wait(0.05)
    has_left.set()
    thread.join()
    assert seen == [False] and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    "command",
    ["generate M --prompt hi", "chat M", "serve M --port 0", "quantize M -o out", "compare M", "bench --shape 8 8"],
)
def test_the_commands_turn_cudnn_off_before_they_use_a_gpu(monkeypatch, tmp_path, command):
    """The GPU is found, and is then lost."""
    real, gpu = torch.empty, SimpleNamespace(device=torch.device("cuda", 99))
    monkeypatch.setattr(torch, "empty", lambda *a, **k: gpu if k.get("device") == "cuda:99" else real(*a, **k))
    (tmp_path / "M").mkdir()
    monkeypatch.chdir(tmp_path)
    assert main([*command.split(), "--device", "cuda:99"]) == 1
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    "options",
    [
        dict(window=5, sinks=torch.tensor([0.5, -1.0])),
        dict(ahead=Value(1, dtype=torch.int64)),
        dict(causal=False, window=3, key_mask=Value(1, dtype=torch.bool)),
        dict(causal=False, bias=torch.arange(6.0).view(3, 2), buckets=(0, 1, 2)),
    ],
)
def test_masked_attention_holds_a_bounded_number_of_scores(monkeypatch, attention_calls, options):
    op, batch = AttentionOp(Value(8), Value(4), Value(4), 2, 1, 0.5, **options), Batch({TOKENS: (11,)})
    masks = {"ahead": torch.arange(11)[:, None] % 3, "key_mask": torch.arange(11)[:, None] != 4}
    inputs = {name: masks.get(name, torch.randn(11, x.width)) for name, x in op.inputs.items()}
    expected = op.reference(batch, **inputs)
    monkeypatch.setattr(attention, "_MOST_SCORES", 70)
    torch.testing.assert_close(op.reference(batch, **inputs), expected)
    assert max(scores for scores, _ in attention_calls[1:]) <= 2 * 3 * 12  # A sink is one more key.


def test_a_kernel_that_is_wrong_for_many_shapes_is_reported_once():
    first_contact = FirstContact("one with many shapes")
    with pytest.warns(qr.FallbackWarning) as caught:
        for error in (136, 137):
            first_contact.report("norm", f"was {error}% off", "the slow reference is running norm")
    assert len(caught) == len(first_contact.failures) == 1
