"""What only Qwen4 has: an indexer that chooses blocks of the cache, and n-grams that reach back into earlier calls."""

import pytest
import torch

from tests.optimize.families import (
    CLOSE,
    NGRAMS,
    assert_close,
    errors,
    falls_back,
    language_model,
    native_calls,
    optimized_and_plain,
    tokens,
)


@pytest.mark.parametrize("name", ["qwen4", "qwen4_moe"])
def test_a_long_prompt_sees_only_the_chosen_blocks(name):
    (model, plain), ids = optimized_and_plain(language_model(name)), tokens(2, 650)
    with native_calls() as calls:
        found = model(ids).logits
    assert len(calls) > 1 and errors(found, plain(ids).logits).quantile(0.98) < CLOSE
    for module in (module for module in plain.modules() if hasattr(module, "token_budget")):
        module.token_budget *= 100
    assert errors(found, plain(ids).logits).median() > 8 * CLOSE


def test_no_ngram_reaches_across_the_end_of_a_text_even_between_calls():
    (model, plain), ids = optimized_and_plain(language_model("qwen4_exp")), tokens(2, 12)
    ids[0, [0, 4, 5]], ids[1, [2, 9]] = NGRAMS["eos_token_id"], NGRAMS["eos_token_id"]
    cache, found = None, []
    for piece in ids.split([1, 1, 3, 1, 4, 2], 1):
        output = model(piece, cache=cache)
        cache, found = output.cache, [*found, output.logits]
    assert_close(torch.cat(found, 1), plain(ids).logits)


def test_embeddings_need_the_ids_for_their_ngrams():
    (model, plain), ids = optimized_and_plain(language_model("qwen4_moe")), tokens(2, 9)
    x, others = model.get_input_embeddings()(ids), tokens(2, 9)
    with native_calls() as calls:
        for inputs in ({"inputs_embeds": x}, {"input_ids": ids}):
            assert_close(*(each(**inputs, ple_input_ids=others).logits for each in (model, plain)))
    assert len(calls) == 2
    with falls_back(match="needs input_ids"):
        assert torch.equal(*(each(inputs_embeds=x).logits for each in (model, plain)))
