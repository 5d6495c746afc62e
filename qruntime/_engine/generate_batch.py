"""transformers' `generate_batch`, on the engine."""

import copy
import functools
import operator
import reprlib
import sys
import weakref
from typing import Any, cast

import torch
from torch import nn
from tqdm.auto import tqdm

from qruntime._engine.request import Request
from qruntime._engine.sampling import Sampler
from qruntime._families import family_of
from qruntime._lowering.family import Decoder
from qruntime._lowering.weights import Unsupported
from qruntime._model.hf_libraries import context_length, is_causal_language_model
from qruntime._optimize.guards import Reliance
from qruntime._optimize.replacement import FastPath, Replacement
from qruntime._optimize.unaltered import check_no_hooks, is_replaced_by_others


class GenerateBatch(Replacement):
    name = "generate_batch"

    def prepare(self) -> tuple[FastPath, Reliance]:
        from qruntime._engine.programs import mtp_program, text_program  # Deferred: most users never call this.

        check_no_hooks(self.module, with_own_hooks=True)
        program = text_program(self.module)
        method = cast(GenerateBatch, weakref.proxy(self))
        return functools.partial(_generate_batch, method, program, mtp_program(self.module)), program.reliance


def attach_generate_batch(model: nn.Module) -> None:
    """To each language model here that holds a decoder with a program."""
    for part in model.modules():
        can = hasattr(type(part), "generate_batch") and is_causal_language_model(part)
        if can and not is_replaced_by_others(part, "generate_batch"):  # noqa: SIM102
            if any(isinstance(family_of(inner), Decoder) for inner in part.modules()):
                vars(part)["generate_batch"] = GenerateBatch(part)


def _generation_config(model: Any, options: dict[str, Any]) -> Any:
    config = copy.deepcopy(options.get("generation_config") or model.generation_config)
    config.update(**{name: value for name, value in options.items() if value is not None and hasattr(config, name)})
    if (config.num_beams or 1) > 1 or config.guidance_scale not in (None, 1):
        raise Unsupported("the call has beams or guidance")
    if config.eos_token_id is None:
        config.eos_token_id = getattr(model.config.get_text_config(), "eos_token_id", None)
    return config


def _token_ids(ids: Any, index: int) -> list[int]:
    try:
        return list(map(operator.index, ids.tolist() if hasattr(ids, "tolist") else ids))
    except TypeError:
        raise TypeError(f"each input must be a list of token ids, and input {index} is {reprlib.repr(ids)}") from None


def _requests(model: Any, options: dict[str, Any]) -> dict[str, Request]:
    """By transformers' ids, in its order."""
    config, batching = _generation_config(model, options), options.get("continuous_batching_config")
    ends = [config.eos_token_id] if isinstance(config.eos_token_id, int) else config.eos_token_id or []
    config.eos_token_id = [token for token in ends if token >= 0] or None
    if (most := config.max_new_tokens) is None:
        most = context_length(model) or sys.maxsize
    seed, top = getattr(batching, "seed", None), 0 if getattr(batching, "return_logprobs", False) else None
    if seed is None and config.do_sample:
        seed = int(torch.randint(1 << 62, (), device="cpu"))  # So it follows `torch.manual_seed`.
    requests: dict[str, Request] = {}
    for index, ids in enumerate(options["inputs"]):
        prompt = _token_ids(ids, index)
        for suffix in (*(f"__child#{child}" for child in range((config.num_return_sequences or 1) - 1)), ""):
            sampler = Sampler(
                model, config, prompt, most, (seed or 0) + len(requests), top_logprobs=top, raw_logprobs=False
            )
            requests[f"req_{index}{suffix}"] = Request(prompt, sampler, most, frozenset(ends))
    return requests


def _generate_batch(method: GenerateBatch, program: Any, mtp: Any, options: dict[str, Any]) -> dict[str, Any] | None:
    from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

    from qruntime._engine.engine import Engine
    from qruntime._engine.programs import mtp_head

    if "inputs" not in options:
        return None
    model = method.module
    requests, engine = _requests(model, options), Engine(model, program, draft_model=mtp_head(model, mtp))
    times: dict[str, list[float]] = {name: [] for name in requests}
    with tqdm(total=len(requests), unit="request", disable=not options.get("progress_bar")) as progress:
        for name, request in requests.items():
            request.on_finish = progress.update
            if options.get("record_timestamps"):
                request.on_token = functools.partial(_note_time, request, times[name])
            try:
                engine.submit(request)
            except ValueError as error:  # As in transformers, it is that request's result, and spoils no other.
                request.finish("error", error)
        engine.run()
    return {
        name: GenerationOutput(
            request_id=name,
            prompt_ids=request.prompt,
            generated_tokens=request.tokens,
            logprobs=[each.chosen for each in request.sampler.logprobs],
            error=str(request.error) if request.error else None,
            status=RequestStatus.FAILED if request.error else RequestStatus.FINISHED,
            created_time=request.created_at,
            lifespan=(request.created_at, request.last_token_at),
            timestamps=times[name] if options.get("record_timestamps") else None,
        )
        for name, request in requests.items()
    }


def _note_time(request: Request, times: list[float], token: int) -> bool:
    times.append(request.last_token_at)
    return False
