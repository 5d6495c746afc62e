"""Tiny optimized models on the engine, and requests for them."""

import functools
import random

import torch
import transformers as tf

import qruntime as qr
from qruntime._engine.draft_models import DraftModel
from qruntime._engine.engine import Engine
from qruntime._engine.programs import text_program
from qruntime._engine.request import Request
from qruntime._engine.sampling import Sampler
from tests.optimize.families import language_model


@functools.cache
def optimized(name, scheme="w8a8", seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = language_model(name, scheme)
        assert qr.optimize(model).path == "native"
    return model


def engine_for(model, drafts=False, draft_model=None, budget=1 << 30):
    if draft_model is not None:
        draft_model = DraftModel(text_program(draft_model), model.config.vocab_size, 2048)
    return Engine(model, text_program(model), drafts or draft_model is not None, draft_model, budget)


def prompt(length, seed=0):
    return random.Random(seed).choices(range(3, 96), k=length)


def request_for(model, tokens, most=12, seed=None, processors=(), **settings):
    """With a seed, it samples. It records each token's log-probability, which shows any change in the logits."""
    config = tf.GenerationConfig(do_sample=seed is not None, **settings)
    return Request(tokens, Sampler(model, config, tokens, most, seed, processors, top_logprobs=0), most)


def completed(engine, *requests):
    """The tokens of each request, and their log-probabilities."""
    for request in requests:
        engine.submit(request)
    engine.run()
    assert [request.error for request in requests] == [None] * len(requests)
    return [(request.tokens, request.sampler.logprobs) for request in requests]
