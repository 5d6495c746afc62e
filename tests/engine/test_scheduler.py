"""An answer is its request's own, whatever else the engine does."""

import pytest
import torch

from qruntime._engine.engine import Engine
from qruntime._errors import PromptTooLong
from tests.engine.engines import completed, engine_for, optimized, prompt, request_for
from tests.optimize.families import CONFIGS

SAMPLE = ("llama", "gemma3", "qwen3_5")
families = pytest.mark.parametrize(
    "name", [name if name in SAMPLE else pytest.param(name, marks=pytest.mark.full) for name in CONFIGS]
)


def mixed_requests(model):
    """Uneven prompts, of which some share a start. Every other one samples."""
    start = prompt(150)
    prompts = [start, start + prompt(9, 1), start[:70] + prompt(30, 2), prompt(1, 3), prompt(25, 4), prompt(4, 5) * 7]
    context = engine_for(model).context
    return [request_for(model, each[: context - 13], seed=i if i % 2 else None) for i, each in enumerate(prompts)]


@families
def test_the_bits_depend_on_neither_load_nor_drafts_nor_cache(name):
    model = optimized(name)
    alone = [completed(engine_for(model), request)[0] for request in mixed_requests(model)]
    engine = engine_for(model, drafts=True)
    assert completed(engine, *mixed_requests(model)) == alone
    again = mixed_requests(model)
    assert [completed(engine, request)[0] for request in again] == alone
    assert again[0].cached_tokens == len(again[0].prompt) - 1 or name == "phi3"
    engine = engine_for(model, draft_model=model)
    drafted = mixed_requests(model)
    assert [completed(engine, request)[0] for request in drafted] == alone
    assert sum(each.drafted_tokens for each in drafted) > sum(each.accepted_tokens for each in drafted) > 0
    assert completed(engine, *mixed_requests(model)) == alone


@families
def test_greedy_answers_are_those_of_generate(name):
    model, tokens = optimized(name), prompt(26)
    right = model.generate(torch.tensor([tokens]), max_new_tokens=12, do_sample=False, repetition_penalty=1.3)
    [(found, _)] = completed(engine_for(model, drafts=True), request_for(model, tokens, repetition_penalty=1.3))
    assert found == right[0, 26:].tolist()


@pytest.mark.parametrize("name", SAMPLE)
def test_a_conversation_reads_each_turn_once(name):
    model, tokens = optimized(name), prompt(100)
    engine = engine_for(model)
    [(answer, _)] = completed(engine, request_for(model, tokens))
    following = request_for(model, tokens + answer + prompt(5, 1))
    rewritten = request_for(model, tokens[:-3] + prompt(20, 2))  # As where a template drops the old reasoning.
    completed(engine, following, rewritten)
    assert following.cached_tokens == 111 and rewritten.cached_tokens >= 84


@pytest.mark.parametrize("name", SAMPLE)
def test_a_start_that_is_shared_is_read_once(name):
    model = optimized(name)
    requests = [request_for(model, prompt(140) + [3 + i] * 30, most=2) for i in range(4)]
    completed(engine_for(model), *requests)
    assert [request.cached_tokens for request in requests] == [0, 140, 140, 140]


@pytest.mark.parametrize("name", SAMPLE)
def test_a_tight_budget_is_kept_and_changes_no_answer(name):
    model = optimized(name)

    def requests():
        return [request_for(model, prompt(55, i), most=14, seed=i) for i in range(5)]

    right, tight = completed(engine_for(model), *requests()), requests()
    budget = engine_for(model).scheduler.runner.bytes_for_sequence(70)
    engine = engine_for(model, drafts=True, budget=budget)
    for request in tight:
        engine.submit(request)
    while engine.is_busy:
        engine.step()
        assert engine.scheduler.bytes_in_use() <= budget
    assert [(request.tokens, request.sampler.logprobs) for request in tight] == right
    with pytest.raises(PromptTooLong, match="a cache size of"):
        engine.submit(request_for(model, prompt(200)))


def test_sequences_that_outgrow_the_budget_take_turns(monkeypatch):
    model = optimized("llama")

    def requests():
        return [request_for(model, prompt(3, i), most=270, seed=i) for i in range(2)]

    engine = engine_for(model, budget=engine_for(model).scheduler.runner.bytes_for_sequence(330))
    preempted, preempt = [], engine.scheduler._preempt
    monkeypatch.setattr(engine.scheduler, "_preempt", lambda sequence: preempted.append(preempt(sequence)))
    assert completed(engine, *requests()) == completed(engine_for(model), *requests()) and preempted


def test_a_long_prompt_is_read_in_chunks_between_the_tokens_of_others():
    model = optimized("llama")
    engine, short, long = engine_for(model), request_for(model, prompt(5)), request_for(model, prompt(900, 1))
    engine.submit(short)
    engine.step()
    engine.submit(long)
    while not long.tokens:
        engine.step()
    assert len(short.tokens) == 5


def test_a_cancelled_request_frees_its_pages_and_a_failed_one_harms_no_other():
    def fail(ids, scores):
        raise ArithmeticError

    model = optimized("qwen3_5")
    engine, leaving = engine_for(model, draft_model=model), request_for(model, prompt(100), most=100)
    engine.submit(leaving)
    while len(leaving.tokens) < 3:
        engine.step()
    leaving.is_cancelled = True
    engine.step()
    assert (leaving.finish_reason, engine.is_busy, engine.scheduler.bytes_in_use()) == ("cancelled", False, 0)
    engine.submit(failing := request_for(model, prompt(5), processors=[fail]))
    assert completed(engine, request_for(model, prompt(9))) == completed(
        engine_for(model), request_for(model, prompt(9))
    )
    assert isinstance(failing.error, ArithmeticError)


def test_unrelated_requests_soon_stop_adding_to_the_memory():
    model = optimized("llama")
    engine, sizes = engine_for(model), []
    for start in range(0, 300, 100):
        completed(engine, *(request_for(model, prompt(6, start + i), most=1) for i in range(100)))
        sizes.append(engine.scheduler.bytes_in_use())
    assert sizes[0] == sizes[1] == sizes[2]


def test_without_a_program_generate_gives_the_same_answer_and_keeps_its_cache():
    model, tokens = optimized("llama"), prompt(30)
    engine, later = Engine(model, None), request_for(model, tokens + prompt(5, 1), seed=1)
    assert completed(engine, request_for(model, tokens, seed=1)) == completed(
        engine_for(model), request_for(model, tokens, seed=1)
    )
    completed(engine, later)
    assert later.cached_tokens == 30


def test_a_budget_that_holds_no_request_is_refused_at_once():
    with pytest.raises(ValueError, match="too small: the shortest request takes"):
        engine_for(optimized("llama"), budget=1000)
