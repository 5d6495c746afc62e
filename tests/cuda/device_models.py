"""What the checks of the program on CUDA and on Ascend share: tiny models, and ways to see what ran."""

import contextlib
import copy
from dataclasses import replace
from unittest import mock

import pytest
import torch

import qruntime as qr
from benchmarks.decoding import replays
from qruntime._model.hf_libraries import cache_name
from qruntime._program import Span
from qruntime._program.device import schedule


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


def with_broken_kernel(executor, name, fault):
    """Passes the results of one kind of fusion through `fault`."""

    def broken(rule):
        def offer(flow, op):
            if (fusion := rule(flow, op)) is None or fusion.name != name:
                return fusion
            return replace(fusion, run=lambda *given: {x: fault(y) for x, y in fusion.run(*given).items()})

        return offer

    return mock.patch.object(executor, "rules", [broken(rule) for rule in executor.rules])


def on_both(family, scheme, dtype, device, input_format=None, **sizes):
    """A model on the device, and its twin on the CPU's reference backend."""
    pytest.importorskip("tqdm")  # A dependency, but `make gpu-check` installs nothing.
    transformers = pytest.importorskip("transformers", minversion="5.17")
    from tests.optimize.families import CONFIGS, randomized

    torch.manual_seed(0)
    config, options = CONFIGS[family](), {"input_format": input_format} if input_format else {}
    if dtype != torch.float32 and hasattr(config, "num_experts_per_tok") and hasattr(config, "num_experts"):
        config.num_experts_per_tok = config.num_experts  # Or one rounding could send a token to another expert.
    config.update(sizes)
    twin = randomized(transformers.AutoModelForCausalLM.from_config(config)).to(dtype)
    model = copy.deepcopy(twin).to(device)
    qr.quantize_model(model, scheme, method="round", **options)
    with qr.use_backend("reference"):
        qr.quantize_model(twin, scheme, method="round", **options)
    return model, twin


@torch.no_grad()
def decoded(model, ids, prompt):
    """The logits of a prefill of so many tokens, and of a decode step for each later one."""
    output, logits, name = None, [], cache_name(model)
    for piece in ids.to(model.device).split([prompt] + [1] * (ids.shape[1] - prompt), 1):
        output = model(piece, **{name: output and output[name]})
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
    outputs, pasts = program.run(store, spans, {name: x.to(program.device) for name, x in inputs.items()})
    return outputs["result"].cpu().split([len(ids) for ids in pieces]), pasts


def assert_ragged_steps_share_a_graph(model, twin):
    """As an engine runs them: a prefill beside decoding rows, drafts, and sequences that sit a step out."""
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


def assert_the_engine_runs(model, twin):
    """Each token is the twin's likeliest, or so close to that as rounding explains."""
    from transformers import GenerationConfig

    from qruntime._engine.draft_models import DraftModel
    from qruntime._engine.engine import Engine
    from qruntime._engine.programs import text_program
    from qruntime._engine.request import Request
    from qruntime._engine.sampling import Sampler

    qr.optimize(model)
    program, start = text_program(model), torch.randint(3, 96, (20,)).tolist()
    engine, requests = Engine(model, program, draft_model=DraftModel(program, 96, 2048), budget=1 << 26), []
    with replays() as replayed:
        for prompts in ([start, [7, 8, 9] * 2], [[*start, 5, 6]]):
            for prompt in prompts:
                requests.append(Request(prompt, Sampler(model, GenerationConfig(), prompt, 8), 8, frozenset()))
                engine.submit(requests[-1])
            engine.run()
    assert [(request.finish_reason, request.error) for request in requests] == [("length", None)] * 3
    assert replayed and requests[-1].cached_tokens
    # The model drafts for itself here, so the two have one store.
    assert engine.scheduler.bytes_in_use() == program.new_store().bytes_in_use() > 0
    for request in requests:
        with qr.use_backend("reference"):
            logits = (
                twin(torch.tensor([request.prompt + request.tokens])).logits[0, len(request.prompt) - 1 : -1].float()
            )
        lost = logits.amax(1) - logits.gather(1, torch.tensor(request.tokens)[:, None])[:, 0]
        assert lost.max() <= (2.0**-10 if model.dtype == torch.float32 else 2.0**-3) * logits.std()
