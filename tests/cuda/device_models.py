"""What the checks of the program on CUDA and on Ascend share: tiny models, and ways to see what ran."""

import contextlib
import copy
from dataclasses import replace
from unittest import mock

import pytest
import torch

import qruntime as qr
from qruntime._program.device import decode, schedule


@contextlib.contextmanager
def references_run():
    """Yields the names of the ops whose references have run on some rows, outside any kernel's trial."""
    names, advance = set(), schedule.Schedule.advance

    def watched(self, index, run, step, tensors):
        fusion = self.fusions[index]
        if (fusion.name == "reference" or run is not fusion.run) and len(tensors[fusion.inputs[0]]):
            names.update(node.op.name for node in fusion.nodes)
        advance(self, index, run, step, tensors)

    with mock.patch.object(schedule.Schedule, "advance", watched):
        yield names


@contextlib.contextmanager
def replays():
    """Yields a list that gains the graph at each of its replays."""
    replayed, new_recorder = [], decode.new_recorder

    def counting(device):
        def record(launch):
            replay = real(launch)
            return lambda: replayed.append(replay) or replay()

        real = new_recorder(device)
        return record

    with mock.patch.object(decode, "new_recorder", counting):
        yield replayed


def with_broken_kernel(executor, name, fault):
    """Passes the results of one kind of fusion through `fault`."""

    def broken(rule):
        def offer(flow, op):
            if (fusion := rule(flow, op)) is None or fusion.name != name:
                return fusion
            return replace(fusion, run=lambda *given: {x: fault(y) for x, y in fusion.run(*given).items()})

        return offer

    return mock.patch.object(executor, "rules", [broken(rule) for rule in executor.rules])


def on_both(family, scheme, dtype, device):
    """A model on the device, and its twin on the CPU's reference backend."""
    pytest.importorskip("tqdm")  # A dependency, but `make gpu-check` installs nothing.
    pytest.importorskip("transformers", minversion="5.17")
    from tests.optimize.families import language_model

    torch.manual_seed(0)
    twin = language_model(family, None, dtype)
    model = copy.deepcopy(twin).to(device)
    qr.quantize_model(model, scheme, method="round")
    with qr.use_backend("reference"):
        qr.quantize_model(twin, scheme, method="round")
    return model, twin


@torch.no_grad()
def decoded(model, ids, prompt):
    """The logits of a prefill of so many tokens, and of a decode step for each later one."""
    output, logits = None, []
    for piece in ids.to(model.device).split([prompt] + [1] * (ids.shape[1] - prompt), 1):
        output = model(piece, past_key_values=output and output.past_key_values)
        logits.append(output.logits)
    return torch.cat(logits, 1).cpu()


@torch.no_grad()
def assert_as_on_the_cpu(found, twin, ids):
    """In fp32 only the order of sums differs. In 16 bits, it may be twice as far from fp32 as the twin itself is."""

    def errors(logits):
        return (logits.float() - exact).norm(dim=-1) / exact.norm(dim=-1)

    with qr.use_backend("reference"):
        own, exact = twin(ids).logits, copy.deepcopy(twin).float()(ids).logits
    assert errors(found).max() <= 2 * errors(own).max() + 2.0**-12, (errors(found), errors(own))
