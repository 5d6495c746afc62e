import math

import pytest
import safetensors.torch
import torch
import transformers as tf
from transformers.modeling_layers import MtpLayer

import qruntime as qr
from qruntime._checkpoints.mtp import _layer_config
from qruntime._engine.engine import Engine
from qruntime._engine.ngrams import NgramLookup
from qruntime._engine.prefix_cache import key_of
from qruntime._engine.programs import mtp_head, mtp_program, text_program
from qruntime._engine.step_costs import StepCosts
from tests.engine.engines import completed, engine_for, optimized, prompt, request_for
from tests.optimize.families import language_model, randomized


def forcing(text):
    """A logits processor under which the model writes this text, prompt included."""
    return lambda ids, scores: scores + 1000 * (torch.arange(scores.shape[1]) == text[ids.shape[1]])


def steps_for(engine, request):
    engine.submit(request)
    steps = 0
    while engine.is_busy:
        engine.step()
        steps += 1
    return steps


def test_ngrams_continue_the_longest_match_and_go_round_a_loop():
    guesses = NgramLookup(key_of([1, 2, 3, 9, 2, 4, 1, 2])).guesses([])
    assert [next(guesses)[0] for _ in range(8)] == [3, 9, 2, 4, 1, 2, 3, 9]
    assert not list(NgramLookup(key_of([1, 2, 3])).guesses([]))


def test_text_that_is_copied_takes_few_steps():
    model, text = optimized("llama"), prompt(60)
    request = request_for(model, text, most=60, processors=[forcing(text * 2)])
    assert steps_for(engine_for(model, drafts=True), request) < 20 and request.tokens == text


def test_a_draft_model_that_is_right_saves_steps_and_one_that_is_wrong_is_dropped():
    model = optimized("llama")
    good, bad = engine_for(model, draft_model=model), engine_for(model, draft_model=optimized("gemma3"))
    assert steps_for(good, request_for(model, prompt(9), most=80)) < 30
    steps_for(bad, request := request_for(model, prompt(9), most=80, seed=0, temperature=9.0))
    assert request.drafted_tokens < 30


@pytest.mark.parametrize("row_cost", [0.01, 0.9])
def test_the_cost_of_a_row_is_learnt_while_the_machine_slows_down(row_cost):
    costs = StepCosts(8)
    for step in range(300):
        rows = (1, 2, 1, 4, 3)[step % 5]
        costs.observe(1, rows, (1 + row_cost * (rows - 1)) * (1 + step / 300))
    assert math.exp(sum(map(costs.increment, (2, 3, 4)))) == pytest.approx(1 + 3 * row_cost, rel=0.05)


@pytest.fixture(scope="module")
def with_mtp(tmp_path_factory):
    """A float checkpoint of Qwen3.5 with a head under its published names, and that head."""
    torch.manual_seed(0)
    folder, model = tmp_path_factory.mktemp("mtp"), language_model("qwen3_5", None)
    model.save_pretrained(folder)
    head = randomized(MtpLayer(_layer_config(model.model), type(model.model.layers[0]), type(model.model.norm), 0))
    published = dict(
        eh_proj="fc", enorm="pre_fc_norm_embedding", hnorm="pre_fc_norm_hidden", post_norm="norm", mtp_block="layers.0"
    )
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for name, tensor in head.state_dict().items():
        part, _, rest = name.partition(".")
        tensors[f"mtp.{published[part]}.{rest}"] = tensor
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder, head


def mtp_engine(model):
    assert qr.optimize(model).path == "native"
    return Engine(model, text_program(model), draft_model=mtp_head(model, mtp_program(model)))


@torch.no_grad()
def test_an_mtp_head_guesses_what_transformers_layer_does(with_mtp, monkeypatch):
    folder, head = with_mtp
    model = qr.load(folder)
    engine, guesses = mtp_engine(model), {}
    drafter = engine.scheduler.drafter

    def learn(draft, chosen, learn=drafter.learn):
        guesses.update({len(draft.sequence.tokens) - len(chosen): token for token in draft.guessed[:1]})
        learn(draft, chosen)

    monkeypatch.setattr(drafter, "learn", learn)
    completed(engine, request := request_for(model, prompt(70), most=20, seed=0))
    ids = torch.tensor([request.prompt + request.tokens])
    hidden, positions = model.model(ids).last_hidden_state[:, :-1], torch.arange(89)[None]
    rope = model.model.rotary_emb(hidden, positions.expand(3, 1, -1))
    mask = torch.full((1, 1, 89, 89), -torch.inf).triu(1)
    right = model.lm_head(head(model.model.embed_tokens(ids[:, 1:]), hidden, rope, mask, positions, None))[0].argmax(1)
    assert len(guesses) >= 3 and guesses == {length: right[length - 2].item() for length in guesses}


@pytest.mark.parametrize("save", [qr.save, tf.PreTrainedModel.save_pretrained])
def test_an_mtp_head_outlasts_quantizing_and_saving_and_changes_no_answer(with_mtp, tmp_path, save):
    model = qr.load(with_mtp[0])
    qr.quantize_model(model, "w8a8", method="round")
    save(model, tmp_path)
    engine = mtp_engine(model := qr.load(tmp_path))

    def requests():
        return [request_for(model, prompt(length)) for length in (80, 40, 100)]

    assert completed(engine, *requests()) == completed(engine_for(model), *requests())
    assert completed(engine, requests()[0]) == completed(engine_for(model), requests()[0])
    assert engine.scheduler.drafter.model.runner.store.bytes_in_use() > 0
