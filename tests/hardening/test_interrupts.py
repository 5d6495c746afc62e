"""Ctrl-C, at moments spread over an operation, leaves either the old state or the new one."""

import copy
import functools
import gc
import signal
import sys

import pytest
import torch
from torch import nn

import qruntime as qr


@pytest.fixture(autouse=True)
def _ctrl_c_raises():
    """A job in the background ignores SIGINT. Python swallows what is raised while it collects garbage."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.disable()
    yield
    gc.enable()
    signal.signal(signal.SIGINT, previous)


def run_until(operation, moment=None):
    """Send SIGINT as the operation makes its `moment`-th call to a function of qruntime's. Returns how many it made."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        is_generator = frame.f_code.co_flags & 0x20  # Closing one swallows exceptions too.
        if frame.f_globals.get("__name__", "").startswith("qruntime") and not is_generator:
            calls += 1
            if calls == moment:
                signal.raise_signal(signal.SIGINT)

    previous = sys.gettrace()
    sys.settrace(count)
    try:
        operation()
    finally:
        sys.settrace(previous)
    return calls


def moments(operation):
    """A spread over the whole operation, and most of its end, where the new state is put in place."""
    operation()
    total = run_until(operation)
    return sorted({*range(1, total, max(total // 12, 1)), *range(max(total - 40, 1), total + 1, 2)})


def make_model():
    return nn.Sequential(nn.Linear(64, 32), nn.Dropout(), nn.Linear(32, 32), nn.Linear(32, 8))


def behaviour(model):
    hooks = sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules())
    result = copy.deepcopy(model).eval()(torch.linspace(-1, 1, 64)).tolist()
    return [type(p) for p in model.parameters()], model.training, hooks, result


def assert_all_or_nothing(change):
    original = make_model()
    change(changed := copy.deepcopy(original))
    outcomes = behaviour(original), behaviour(changed)
    for moment in moments(lambda: change(copy.deepcopy(original))):
        model = copy.deepcopy(original)
        with pytest.raises(KeyboardInterrupt):
            run_until(functools.partial(change, model), moment)
        assert behaviour(model) in outcomes, f"at call {moment}"
        assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


@pytest.mark.parametrize("calibrated", [False, True])
def test_during_a_conversion(calibrated):
    calibration = [torch.randn(16, 64)] if calibrated else None
    assert_all_or_nothing(lambda model: qr.quantize_model(model, "int4-g32", calibration=calibration))


def test_during_a_load(tmp_path):
    qr.quantize_model(saved := make_model(), "w8a8")
    qr.save(saved, tmp_path)
    assert_all_or_nothing(lambda model: qr.load_into(model, tmp_path))


def test_during_a_save(tmp_path):
    old, new = make_model(), make_model()
    qr.quantize_model(old, "w8a16")
    qr.quantize_model(new, "w8a8")

    def save_over_the_old(moment=None):
        qr.save(old, tmp_path)
        return run_until(lambda: qr.save(new, tmp_path, max_shard_size=1000), moment)

    save_over_the_old()
    total = save_over_the_old()
    for moment in {*range(1, total, total // 12), *range(total - 12, total + 1)}:
        with pytest.raises(KeyboardInterrupt):
            save_over_the_old(moment)
        assert behaviour(qr.load_into(make_model(), tmp_path)) in (behaviour(old), behaviour(new)), f"at call {moment}"
