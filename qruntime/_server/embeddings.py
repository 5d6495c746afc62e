"""An encoder's pooled outputs, of unit length as OpenAI's are."""

import base64
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qruntime._engine.engine import check_prompt
from qruntime._model.hf_libraries import context_length
from qruntime._server.protocol import EmbeddingBody, Json
from qruntime._text.prompts import check_characters, encode_text

MAX_TOKENS = 300_000
"""Of one request."""
_BATCH_TOKENS = 2048  # With padding. Other requests take their turn between batches.
_USUAL_CONTEXT = 512


class Embedder:
    def __init__(self, model: Any, tokenizer: Any, pooling: str) -> None:
        self._model, self._tokenizer, self._pooling = model.base_model, tokenizer, pooling
        self._vocabulary, self._width = model.get_input_embeddings().weight.shape[0], model.config.hidden_size
        self.context = context_length(model) or _USUAL_CONTEXT

    def encode(self, body: EmbeddingBody) -> list[list[int]]:
        if (body.dimensions or 0) > self._width:
            raise ValueError(f"dimensions is {body.dimensions}, and the model has {self._width}")
        texts, total = [], 0
        for text in body.input:
            if not text:
                raise ValueError("an input is empty")
            check_characters(len(text), self.context)
            texts.append(encode_text(self._tokenizer, text) if isinstance(text, str) else text)
            check_prompt(texts[-1], self._vocabulary, self.context, room=0)
            if (total := total + len(texts[-1])) > MAX_TOKENS:
                raise ValueError(f"the inputs have over {MAX_TOKENS:,} tokens together")
        return texts

    @staticmethod
    def batches(texts: list[list[int]]) -> Iterator[list[int]]:
        """Indices of texts whose lengths are alike."""
        order = sorted(range(len(texts)), key=lambda index: -len(texts[index]))
        while order:
            count = max(_BATCH_TOKENS // len(texts[order[0]]), 1)
            yield order[:count]
            order = order[count:]

    @torch.no_grad()
    def embed(self, texts: list[list[int]]) -> Tensor:
        """`[texts, width]`, on the CPU."""
        longest, device, padding = max(map(len, texts)), self._model.device, self._tokenizer.pad_token_id or 0
        ids = torch.tensor([text + [padding] * (longest - len(text)) for text in texts], device=device)
        mask = (torch.arange(longest) < torch.tensor([[len(text)] for text in texts])).long().to(device)
        hidden = self._model(input_ids=ids, attention_mask=mask).last_hidden_state.float().cpu()
        return torch.stack([self._pool(rows[: len(text)]) for rows, text in zip(hidden, texts, strict=True)])

    def _pool(self, rows: Tensor) -> Tensor:
        if self._pooling in ("cls", "lasttoken"):
            return rows[0 if self._pooling == "cls" else -1]
        return rows.amax(0) if self._pooling == "max" else rows.mean(0)

    @staticmethod
    def entry(body: EmbeddingBody, index: int, vector: Tensor) -> Json:
        values = F.normalize(vector[: body.dimensions], dim=0).numpy().astype("<f4")
        embedding = base64.b64encode(values.tobytes()).decode() if body.encoding_format == "base64" else values.tolist()
        return {"object": "embedding", "index": index, "embedding": embedding}
