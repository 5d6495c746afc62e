"""Errors in OpenAI's form."""

from typing import Any

from fastapi.responses import JSONResponse

from qruntime._errors import PromptTooLong

_MAX_MESSAGE = 1000
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message[:_MAX_MESSAGE])
        self.status, self.param, self.code = status, param and param[:_MAX_MESSAGE], code

    @classmethod
    def from_refusal(cls, error: ValueError) -> "ApiError":
        return cls(str(error), code="context_length_exceeded" if isinstance(error, PromptTooLong) else None)

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return JSONResponse(self.body(), self.status, headers)
