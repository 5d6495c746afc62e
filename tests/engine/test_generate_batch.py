import copy

import pytest
import torch
import transformers as tf

import qruntime as qr
from tests.engine.engines import optimized, prompt
from tests.optimize.families import language_model, native_calls

PROMPTS = [prompt(length, length) for length in (70, 1, 9, 30)]


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_it_gives_what_a_loop_gives_in_the_steps_of_one_prompt(name):
    model = optimized(name)
    end = model.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=4)[0, -1].item()
    config = tf.GenerationConfig(max_new_tokens=10, eos_token_id=end, pad_token_id=0)
    right = [model.generate(torch.tensor([each]), config)[0, len(each) :].tolist() for each in PROMPTS]
    with native_calls() as calls:
        results = model.generate_batch(PROMPTS, config, record_timestamps=True)
    assert list(results) == ["req_0", "req_1", "req_2", "req_3"] and len(calls) <= 14
    assert [result.generated_tokens for result in results.values()] == right
    assert all(r.is_finished() and len(r.timestamps) == len(r.generated_tokens) for r in results.values())


def test_samples_differ_and_follow_the_seed():
    def sampled(seed):
        torch.manual_seed(seed)
        config = tf.GenerationConfig(do_sample=True, num_return_sequences=3)
        results = optimized("llama").generate_batch(PROMPTS[:1], config, max_new_tokens=6)
        return [tuple(result.generated_tokens) for result in results.values()]

    assert sampled(1) == sampled(1) and len({*sampled(1), *sampled(2)}) == 6


def test_a_bad_prompt_spoils_no_other():
    results = optimized("llama").generate_batch([[3], [], [96], [3] * 2048, torch.tensor([3])], max_new_tokens=2)
    assert [bool(result.error) for result in results.values()] == [False, True, True, True, False]
    assert results["req_0"].generated_tokens == results["req_4"].generated_tokens
    assert optimized("llama").generate_batch([]) == {}


def test_it_follows_changes_to_the_model_and_copies_of_it():
    def answer(model):
        return model.generate_batch(PROMPTS[2:3], max_new_tokens=6)["req_0"].generated_tokens

    model = language_model("llama", "w8a8")
    qr.optimize(model)
    before, twin = answer(model), copy.deepcopy(model)
    model.model.norm.weight.data.neg_()
    assert answer(twin) == before != answer(model)
    assert answer(model) == model.generate(torch.tensor(PROMPTS[2:3]), max_new_tokens=6)[0, 9:].tolist()


@pytest.mark.parametrize("wrong", ["Hello", 3, [1.5], torch.tensor([[3]])])
def test_an_input_that_is_no_list_of_ids_is_named(wrong):
    with pytest.raises(TypeError, match="list of token ids, and input 1 is"):
        optimized("llama").generate_batch([[3], wrong], max_new_tokens=2)
