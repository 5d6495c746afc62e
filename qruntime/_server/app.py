"""The routes."""

import asyncio
import functools
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath
from typing import TypeVar

import prometheus_client
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from torch import Tensor

from qruntime._generation import Answer
from qruntime._server.embeddings import Embedder
from qruntime._server.errors import ApiError
from qruntime._server.gate import Admission
from qruntime._server.metrics import Metrics
from qruntime._server.prompting import Prompter
from qruntime._server.protocol import MAX_CHOICES, Body, ChatBody, CompletionBody, EmbeddingBody, GenerationBody, Json
from qruntime._server.responses import ChatResponder, CompletionResponder, Responder
from qruntime._server.worker import Job, Worker

T = TypeVar("T")
B = TypeVar("B", bound=Body)
G = TypeVar("G", bound=GenerationBody)

_PREPARING_THREADS = 4


class Api:
    """Serves one model, which either writes text or embeds it."""

    def __init__(self, name: str, model: Prompter | Embedder) -> None:
        self._name, self._model, self._created = name, model, int(time.time())
        engine = model.generator.engine if isinstance(model, Prompter) else None
        self._metrics = Metrics(engine)
        self.worker = Worker(engine, self._metrics.record_job)
        self._threads = ThreadPoolExecutor(_PREPARING_THREADS, "qruntime-prompts")

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None, redirect_slashes=False)
        app.add_route("/health", self._health)
        app.add_route("/metrics", self._show_metrics)
        app.add_route("/v1/models", self._list_models)
        app.add_route("/v1/models/{name:path}", self._show_model)
        app.add_route("/v1/chat/completions", self._chat, ["POST"])
        app.add_route("/v1/completions", self._complete, ["POST"])
        app.add_route("/v1/embeddings", self._embed, ["POST"])
        for kind in (ApiError, HTTPException, Exception):
            app.add_exception_handler(kind, _error_response)
        return app

    async def _health(self, request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def _show_metrics(self, request: Request) -> Response:
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    def _description(self) -> Json:
        context = (self._model if isinstance(self._model, Embedder) else self._model.generator.engine).context
        owner = {"created": self._created, "owned_by": "qruntime"}
        return {
            "id": self._name,
            "object": "model",
            **owner,
            "max_model_len": None if context == sys.maxsize else context,
        }

    async def _list_models(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._description()]})

    async def _show_model(self, request: Request) -> Response:
        self._check_name(request.path_params["name"])
        return JSONResponse(self._description())

    def _check_name(self, name: str | None) -> None:
        if name and name not in (self._name, PurePath(self._name).name):
            message = f"this server has only the model {self._name!r}, and not {name!r}"
            raise ApiError(message, 404, param="model", code="model_not_found")

    def _parse(self, admission: Admission, kind: type[B]) -> B:
        body = kind.parse(admission.body)
        self._check_name(body.model)
        return body

    async def _prepare(self, function: Callable[[B], T], body: B) -> T:
        """Templates, tokenizers, schemas and images would hold up the other clients' streams."""
        try:
            return await asyncio.wrap_future(self._threads.submit(function, body))
        except ValueError as error:
            raise ApiError.from_refusal(error) from None

    @property
    def _prompter(self) -> Prompter:
        if not isinstance(self._model, Prompter):
            raise ApiError("this model writes no text; it serves /v1/embeddings")
        return self._model

    async def _chat(self, request: Request) -> Response:
        return await self._generate(request.scope["admission"], ChatBody, self._prompter.chat, ChatResponder)

    async def _complete(self, request: Request) -> Response:
        admission = request.scope["admission"]
        return await self._generate(admission, CompletionBody, self._prompter.completion, CompletionResponder)

    async def _generate(
        self, admission: Admission, kind: type[G], prepare: Callable[[G], list[Answer]], respond: type[Responder]
    ) -> Response:
        body = self._parse(admission, kind)
        if body.choices > MAX_CHOICES:
            raise ApiError(f"a request may ask for at most {MAX_CHOICES} answers")
        admission.hold_answers(body.choices)
        job = Job(await self._prepare(prepare, body))
        admission.hold_bytes(sum(x.nbytes for x in job.answers[0].request.media.values() if isinstance(x, Tensor)))
        admission.callback(job.cancel)
        self.worker.submit(job)
        responder = respond(self._prompter.generator, self._name, body, job)
        if body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(responder.events(), media_type="text/event-stream", headers=headers)
        return JSONResponse(await responder.whole())

    async def _embed(self, request: Request) -> Response:
        if not isinstance(embedder := self._model, Embedder):
            raise ApiError("this model gives no embeddings; serve an encoder for those")
        body = self._parse(admission := request.scope["admission"], EmbeddingBody)
        admission.hold_answers(1)
        texts, entries = await self._prepare(embedder.encode, body), dict[int, Json]()
        for batch in embedder.batches(texts):
            vectors = await self.worker.call(functools.partial(embedder.embed, [texts[index] for index in batch]))
            entries |= {i: embedder.entry(body, i, vector) for i, vector in zip(batch, vectors, strict=True)}
        self._metrics.record_embedding(tokens := sum(map(len, texts)))
        data, usage = [entries[index] for index in sorted(entries)], {"prompt_tokens": tokens, "total_tokens": tokens}
        return JSONResponse({"object": "list", "data": data, "model": self._name, "usage": usage})


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = ", ".join(route.path for route in request.app.routes if "{" not in route.path)
        hint = f". The routes are {routes}" * (error.status_code == 404)
        error = ApiError(f"{error.detail}: {request.method} {request.scope['path']}{hint}", error.status_code)
    return (
        error if isinstance(error, ApiError) else ApiError(f"the server failed: {type(error).__name__}", 500)
    ).response()
