"""Tokens a second at batch 1, beside transformers in bf16: `python -m benchmarks.decoding cuda w4a16`.

The models have random weights, the widths of Qwen3-8B and of Qwen3-30B-A3B, and as many layers as each line says.
The exit status is 1 if a model has no program, a kernel fails its first trial, or no graph is replayed.
"""

import contextlib
import gc
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch

import qruntime as qr
from qruntime._program.device import decode

_PROMPT, _TOKENS = 128, 96


class Shape(NamedTuple):
    family: str
    most_layers: int
    layer_bytes: float
    """In bf16."""
    config: dict[str, Any]


_COMMON = dict(vocab_size=151936, num_attention_heads=32, head_dim=128)
_EXPERTS = dict(num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=True)
SHAPES = {
    "Qwen3-8B": Shape(
        "qwen3", 36, 0.39e9, _COMMON | dict(hidden_size=4096, intermediate_size=12288, num_key_value_heads=8)
    ),
    "Qwen3-30B-A3B": Shape("qwen3_moe", 12, 1.25e9, _COMMON | _EXPERTS | dict(hidden_size=2048, num_key_value_heads=4)),
}


@contextlib.contextmanager
def replays() -> Iterator[list[Callable[[], None]]]:
    """Yields a list that gains the graph at each of its replays."""
    replayed, new_recorder = list[Callable[[], None]](), decode.new_recorder

    def counting(device: torch.device) -> Any:
        def record(launch: Callable[[], None]) -> Callable[[], None]:
            def counted() -> None:
                replayed.append(replay)
                replay()

            assert real
            replay = real(launch)
            return counted

        real = new_recorder(device)
        return real and record

    with mock.patch.object(decode, "new_recorder", counting):
        yield replayed


def _in_generate(model: Any, prompt: list[int], tokens: int) -> float:
    from qruntime._engine.stopwatch import time_generate

    ids = torch.tensor([prompt], device=model.device)
    return time_generate(model, ids, tokens, eos_token_id=None).tokens_per_second or 0.0


def _in_the_engine(model: Any, prompt: list[int], tokens: int) -> float:
    """As the commands run it, but with no drafts, which a random model's repeated tokens would flatter."""
    from qruntime._engine.engine import Engine
    from qruntime._engine.programs import text_program
    from qruntime._engine.request import Request
    from qruntime._engine.sampling import Sampler

    engine = Engine(model, text_program(model), drafts=False)
    engine.submit(request := Request(prompt, Sampler(model, model.generation_config, prompt, tokens), tokens))
    engine.run()
    if request.error:
        raise request.error
    return request.tokens_per_second or 0.0


def _after_warming_up(run: Callable[[Any, list[int], int], float], model: Any, tokens: int) -> float:
    return max(run(model, torch.randint(model.config.vocab_size, (_PROMPT,)).tolist(), tokens) for _ in range(2))


def _own_rate(model: Any, tokens: int) -> float:
    """cuDNN's attention builds a plan for each length, so the peer gets the better of torch's default and the rest."""
    rate, backends = _after_warming_up(_in_generate, model, tokens), torch.backends.cuda
    if model.device.type == "cuda" and backends.cudnn_sdp_enabled():
        backends.enable_cudnn_sdp(False)
        try:
            rate = max(rate, _after_warming_up(_in_generate, model, tokens))
        finally:
            backends.enable_cudnn_sdp(True)
    return rate


@torch.no_grad()
def measure(shape: Shape, scheme: str, device: str, tokens: int = _TOKENS) -> dict[str, Any]:
    """`faults` lists whatever kept the model from its fastest path."""
    import transformers

    gc.collect()
    layers, module = shape.most_layers, torch.get_device_module(device)
    if device != "cpu":  # A third of the memory leaves room for the head, and for quantizing.
        module.empty_cache()
        layers = max(min(layers, int(module.mem_get_info()[0] / 3 / shape.layer_bytes)), 1)
    config = transformers.AutoConfig.for_model(shape.family, num_hidden_layers=layers, **shape.config)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    rates = {"bf16 transformers": _own_rate(model, tokens)}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", qr.FallbackWarning)
        qr.quantize_model(model, scheme, method="round")
        report = qr.optimize(model)
        faults = [] if report.path == "graph" else [f"it has no program: {report.reason}"]
        with replays() as replayed:
            for name, run in () if faults else (("generate", _in_generate), ("the engine", _in_the_engine)):
                replayed.clear()
                rates[name] = _after_warming_up(run, model, tokens)
                faults += [f"{name} replayed {len(replayed)} graphs for {2 * tokens} tokens"] * (len(replayed) < tokens)
    faults += [str(each.message) for each in caught if issubclass(each.category, qr.FallbackWarning)]
    return {"layers": layers, "tokens_per_second": rates, "faults": faults}


def describe(name: str, result: dict[str, Any]) -> str:
    (peer, base), *ours = result["tokens_per_second"].items()
    figures = [f"{rate:.1f} in {way} ({rate / base:.2f}x)" for way, rate in ours] + [f"{base:.1f} in {peer}"]
    return f"{name}, {result['layers']} layers, tokens a second: {', '.join(figures)}"


def main(device: str, *schemes: str) -> int:
    failed = False
    for scheme in schemes:
        for name, shape in SHAPES.items():
            try:
                result = measure(shape, scheme, device)
                print(describe(f"{name} {scheme}", result), flush=True)
                faults = result["faults"]
            except Exception:  # The other models still get their turn.
                faults = [traceback.format_exc()]
            for fault in faults:
                print(f"FAILED {name} {scheme}: {fault}", flush=True)
                failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 2 else __doc__)
