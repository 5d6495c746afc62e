"""Weights with a transform stay on the native path, which follows every change to one."""

import peft
import pytest
import torch

from tests.optimize.families import (
    CLOSE,
    assert_close,
    errors,
    language_model,
    native_calls,
    optimized_and_plain,
    tokens,
)
from tests.tensor.transforms import ALL, transform_weights


@pytest.mark.parametrize(
    ("name", "kinds"), [("llama", ALL), ("gpt2", ALL), ("mixtral", "order"), ("mixtral", ALL), ("gpt_oss", ALL)]
)
def test_the_native_path_applies_it(name, kinds):
    (model, plain), ids = optimized_and_plain(transform_weights(language_model(name), kinds)), tokens(2, 9)
    with native_calls() as calls:
        assert errors(model(ids).logits, plain(ids).logits).max() < CLOSE
    assert len(calls) == 1


def transform_of(model):
    return model.model.layers[1].mlp.up_proj.weight._contents.transform


CHANGES = {
    "new transforms": lambda m: transform_weights(m, "order"),
    "none": lambda m: m.load_state_dict(language_model().state_dict()),
    "values": lambda m: transform_of(m).up.mul_(9),
    "memory": lambda m: setattr(transform_of(m).down, "data", torch.randn(3, 64)),
    "order": lambda m: setattr(transform_of(m).permutation, "data", torch.randperm(64)),
    "shared memory": lambda m: transform_of(m.share_memory()).channel_scale.neg_(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect(name):
    pair, ids, results = (
        optimized_and_plain(transform_weights(language_model(), "scale order factors")),
        tokens(2, 9),
        [],
    )
    before = pair[0](ids).logits
    with native_calls() as calls:
        for model in pair:
            torch.manual_seed(1)
            CHANGES[name](model)
            results.append(model(ids).logits)
    assert errors(results[0], before).max() > 4 * CLOSE
    assert_close(*results)
    assert len(calls) == 1


def test_a_merged_adapter_and_a_trained_head_stay_native():
    pair, ids, results = optimized_and_plain(language_model()), tokens(2, 9), []
    before = pair[0](ids).logits
    for model in pair:
        torch.manual_seed(1)
        config = peft.LoraConfig(r=4, lora_alpha=1, target_modules=["v_proj", "down_proj"], init_lora_weights=False)
        peft.get_peft_model(model, config).merge_and_unload()
        assert model.model.layers[0].mlp.down_proj.weight._contents.transform.up.shape == (64, 4)
        with native_calls() as calls:
            results.append(model(ids).logits)
            model.lm_head.weight.requires_grad_().data.mul_(2)
            results.append(model(ids).logits)
        assert len(calls) == 2 * (model is pair[0])
    assert errors(results[0], before).max() > 4 * CLOSE
    assert_close(torch.cat(results[:2]), torch.cat(results[2:]))
