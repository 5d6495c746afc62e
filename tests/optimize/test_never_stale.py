"""Whatever is done to an optimized model, it gives what the unoptimized one gives."""

import copy
import functools
import gc
import inspect
import pickle
import weakref

import pytest
import torch
import transformers as tf
from torch import nn
from torch.nn.utils import parametrize, prune

import qruntime as qr
from tests.optimize.families import (
    CLOSE,
    CONFIGS,
    DELTA,
    SIZES,
    assert_close,
    errors,
    falls_back,
    language_model,
    native_calls,
    optimized_and_plain,
    randomized,
    tokens,
)


def mlp(model):
    return model.model.layers[1].mlp


def new_weight(layer, format="int8"):
    return qr.quantize(torch.randn(layer.weight.shape) / 8, format)


def add_lora(model):
    import peft

    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False), model)


def swap_projections(model):
    torch.utils.swap_tensors(mlp(model).up_proj.weight, mlp(model).gate_proj.weight)


def write_after_sharing(model):
    model.share_memory()
    mlp(model).up_proj.weight.copy_(new_weight(mlp(model).up_proj, "uint4-g64"))


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


STAY_NATIVE = {
    "write": lambda m: mlp(m).up_proj.weight.copy_(torch.randn(96, 64) / 8),
    "write a norm": lambda m: m.model.norm.weight.data.mul_(2),
    "new data": lambda m: setattr(m.model.norm.weight, "data", torch.randn(64)),
    "new quantized data": lambda m: setattr(mlp(m).up_proj.weight, "data", new_weight(mlp(m).up_proj)),
    "new parameter": lambda m: setattr(mlp(m).up_proj, "weight", nn.Parameter(new_weight(mlp(m).up_proj), False)),
    "no bias": lambda m: setattr(mlp(m).down_proj, "bias", None),
    "new layer": lambda m: setattr(mlp(m), "down_proj", nn.Linear(96, 64)),
    "swap": swap_projections,
    "lora": add_lora,
    "shared memory": write_after_sharing,
    "attribute": lambda m: setattr(m.model.layers[0].self_attn, "scaling", 1.0),
    "activation": lambda m: setattr(mlp(m), "act_fn", nn.ReLU()),
    "frequencies": lambda m: m.model.rotary_emb.inv_freq.mul_(2),
    "state dict": lambda m: m.load_state_dict(language_model().state_dict()),
    "hook on the whole": lambda m: m.register_forward_pre_hook(lambda _, arguments: arguments[0].flip(1)),
    "hook on the head": lambda m: m.lm_head.register_forward_hook(lambda *call: call[2] * 2),
}
LEAVE_NATIVE = {
    "hook": lambda m: mlp(m).up_proj.register_forward_hook(lambda *call: call[2] * 2),
    "pre-hook": lambda m: mlp(m).register_forward_pre_hook(lambda _, arguments: arguments[0] * 2),
    "forward": lambda m: setattr(mlp(m), "forward", torch.tanh),
    "class": lambda m: setattr(mlp(m).up_proj, "__class__", Doubled),
    "parametrization": lambda m: parametrize.register_parametrization(m.model.norm, "weight", nn.Tanh()),
    "pruning": lambda m: prune.l1_unstructured(m.model.norm, "weight", 0.5),
    "not causal": lambda m: [setattr(layer.self_attn, "is_causal", False) for layer in m.model.layers],
    "fewer layers": lambda m: setattr(m.config, "num_hidden_layers", 1),
    "dropout": lambda m: [setattr(layer.self_attn, "attention_dropout", 0.5) for layer in m.train().model.layers],
}


@pytest.mark.parametrize("name", [*STAY_NATIVE, *LEAVE_NATIVE])
def test_a_change_takes_effect(name):
    pair, ids, results = optimized_and_plain(language_model()), tokens(2, 9), []
    before = pair[0](ids).logits
    with native_calls() as calls, falls_back(name in LEAVE_NATIVE and name != "dropout"):
        for model in pair:
            torch.manual_seed(1)
            (STAY_NATIVE | LEAVE_NATIVE)[name](model)
            results.append(model(ids).logits)
    assert errors(results[0], before).max() > 4 * CLOSE
    assert_close(*results)
    assert len(calls) == (name in STAY_NATIVE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_casting(dtype):
    (model, plain), ids = (
        optimized_and_plain(language_model(scheme=None if dtype == torch.float64 else "w4a16")),
        tokens(2, 9),
    )
    model(ids)
    with falls_back(dtype == torch.float64):
        assert errors(model.to(dtype)(ids).logits, plain.to(dtype)(ids).logits).max() <= 8 * torch.finfo(dtype).eps


def test_the_native_path_returns_when_a_hook_goes():
    (model, _), ids, seen = optimized_and_plain(language_model()), tokens(1, 9), []
    for add in (mlp(model).register_forward_hook, nn.modules.module.register_module_forward_hook):
        with native_calls() as calls:
            with add(lambda module, *_: seen.append(module)), falls_back(match="hook"):
                model(ids)
            assert not calls and seen.count(mlp(model)) == 1
            model(ids)
        assert len(calls) == 1
        seen.clear()


@pytest.mark.parametrize(
    "options",
    [
        dict(output_router_logits=True),
        dict(attention_mask=torch.ones(1, 1, 9, 9, dtype=torch.bool)),
        dict(position_ids=torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]]), use_cache=False),
        dict(is_causal=False),
    ],
    ids=["recording", "own mask", "packed", "not causal"],
)
def test_calls_that_need_the_models_own_forward(options):
    (model, plain), ids = optimized_and_plain(language_model()), tokens(1, 9)
    with falls_back():
        found, expected = model(ids, **options), plain(ids, **options)
    model(ids, **options)  # It warns only once.
    assert torch.equal(found.logits, expected.logits) and found.keys() == expected.keys()
    with native_calls() as calls:
        assert type(model(ids, return_dict=False)) is tuple
    assert calls


def test_gradients_and_autocast():
    pair, ids = optimized_and_plain(language_model()), tokens(2, 9)
    with torch.enable_grad():
        for model in pair:
            model(ids, labels=ids).loss.backward()
    assert torch.equal(*(model.model.layers[0].input_layernorm.weight.grad for model in pair))
    with torch.autocast("cpu", torch.bfloat16), falls_back(match="autocast"):
        assert torch.equal(*(model(ids).logits for model in pair))


def test_copies_and_files_see_the_same_model(tmp_path):
    (model, plain), ids = optimized_and_plain(language_model()), tokens(2, 9)
    before, twin, unpickled = model(ids).logits, copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    assert list(model.state_dict()) == list(plain.state_dict())
    qr.save(model, tmp_path)
    model.model.norm.weight.zero_()
    assert torch.equal(twin(ids).logits, before)
    for other in (unpickled, qr.load(tmp_path)):
        assert torch.equal(other(ids).logits, plain(ids).logits)
        assert qr.optimize(other).path == "native"


def test_compilers_trace_the_models_own_forward():
    (model, plain), ids = optimized_and_plain(language_model()), tokens(2, 9)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert torch.equal(compiled(ids, use_cache=False).logits, plain(ids).logits)


@pytest.mark.parametrize("scheme", ["w4a16", "w4a8"])
@pytest.mark.parametrize("part", ["mlp", "rotary"])
def test_a_model_that_has_changed_upstream_is_left_alone(monkeypatch, scheme, part):
    module, real = tf.models.llama.modeling_llama, tf.models.llama.modeling_llama.LlamaMLP.forward
    if part == "mlp":
        monkeypatch.setattr(module.LlamaMLP, "forward", lambda self, x: 1.15 * real(self, x))
    else:
        monkeypatch.setattr(module, "rotate_half", lambda x: x.flip(-1))
    model = language_model(scheme=scheme)
    report = qr.optimize(model)
    assert report.path == "eager" and "differs from its own forward" in report.reason
    assert not any("forward" in vars(module) for module in model.modules())


def test_reasons_and_bad_arguments():
    assert "no family" in qr.optimize(tf.Starcoder2ForCausalLM(tf.Starcoder2Config(**SIZES))).reason
    model = language_model()
    with qr.use_backend("reference"):
        assert "reference backend has no native path" in qr.optimize(model).reason
    LEAVE_NATIVE["hook"](model)
    assert "layers.1.mlp.up_proj has a hook" in qr.optimize(model).reason
    with pytest.raises(ValueError, match="cache_format"):
        qr.optimize(model, cache_format="int4")
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        qr.optimize("model")


def test_the_self_check_sees_a_builder_that_misreads(monkeypatch):
    from qruntime._lowering import blocks, recurrent

    def reason(name, **settings):
        config = CONFIGS[name]()
        vars(config).update(settings)
        return qr.optimize(randomized(tf.AutoModelForCausalLM.from_config(config))).reason

    with monkeypatch.context() as patch:
        patch.setattr(blocks, "window_of", lambda config, layer: config.sliding_window + 8)
        assert "other layers or windows" in reason("mistral", sliding_window=200)
        patch.setattr("qruntime._optimize.cache.CacheAdapter._fits", lambda *arguments: True)
        assert "differs from its own forward" in reason("mistral", sliding_window=200)
    assert reason("mistral", sliding_window=200) == ""
    # This shows only in a step from the cache.
    monkeypatch.setitem(DELTA, "linear_value_head_dim", 16)
    monkeypatch.setattr(recurrent, "MatrixState", functools.partial(recurrent.MatrixState, shown_transposed=True))
    assert "differs from its own forward" in reason("qwen3_5")


def test_a_class_that_is_patched_later_and_a_list_that_changes(monkeypatch):
    (model, plain), ids = optimized_and_plain(language_model("gemma3")), tokens(1, 300)
    rotary, before = type(model.model.rotary_emb), model(ids).logits
    with monkeypatch.context() as patch, falls_back(match="has been patched"):
        patch.setattr(
            rotary, "forward", lambda self, x, at, kind, own=rotary.forward: own(self, x, at.clamp(max=99), kind)
        )
        assert torch.equal(model(ids).logits, plain(ids).logits)
    with native_calls() as calls:
        for each in (model, plain):
            each.config.layer_types[0] = "full_attention"
        found = model(ids).logits
    assert calls and errors(found, before).max() > 4 * CLOSE
    assert_close(found, plain(ids).logits)


@pytest.mark.parametrize("kind", ["language", "encoder"])
def test_a_deleted_model_is_freed_at_once(kind):
    model = language_model() if kind == "language" else tf.BertModel(tf.BertConfig(**SIZES)).eval()
    assert qr.optimize(model).path == "native"
    ids, forward = tokens(1, 9), model.forward
    expected, weight = model(ids)[0], weakref.ref(next(model.parameters()))
    gc.disable()
    try:
        del model
        assert torch.equal(forward(ids)[0], expected)  # As a bound method would, it goes on working.
        del forward
        assert weight() is None
    finally:
        gc.enable()


def test_an_argument_that_the_model_ignores_costs_nothing():
    (model, _), ids = optimized_and_plain(language_model()), tokens(1, 9)
    with native_calls() as calls:
        assert torch.equal(model(ids, tokenizer=object(), token_type_ids=ids).logits, model(ids).logits)
    assert len(calls) == 2
