"""What every request passes before it reaches a route."""

import asyncio
import contextlib
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from qruntime._server.errors import ApiError

MAX_BODY_BYTES = 16 << 20
MAX_BODY_SECONDS = 60
MAX_HELD_BYTES = 1 << 30
"""Of the bodies and the decoded images of all requests together."""
MAX_ANSWERS = 256
"""Running or waiting."""


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class Quota:
    def __init__(self, limit: int, unit: str) -> None:
        self.used, self._limit, self._unit = 0, limit, unit

    def take(self, amount: int, until: contextlib.ExitStack) -> None:
        if self.used + amount > self._limit:
            message = f"the server is full: it holds at most {self._limit:,} {self._unit}; try again later"
            raise ApiError(message, 429, code="queue_full")
        self.used += amount
        until.callback(self._give_back, amount)

    def _give_back(self, amount: int) -> None:
        self.used -= amount


class Admission(contextlib.ExitStack):
    """A request's body and its share of the quotas. It is closed when the response ends or the client leaves."""

    body = b""

    def __init__(self, held_bytes: Quota, answers: Quota) -> None:
        super().__init__()
        self._held_bytes, self._answers = held_bytes, answers

    def hold_bytes(self, count: int) -> None:
        self._held_bytes.take(count, self)

    def hold_answers(self, count: int) -> None:
        self._answers.take(count, self)


class Gate:
    """ASGI middleware. Routes find their `Admission` in the scope, and are cancelled if the client leaves."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._api_key = app, api_key
        self._quotas = Quota(MAX_HELD_BYTES, "bytes of requests"), Quota(MAX_ANSWERS, "answers")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with Admission(*self._quotas) as admission:
            try:
                self._check_caller(scope)
                if not await _read_body(scope, receive, admission):
                    return
            except ApiError as error:
                return await error.response()(scope, receive, send)
            route = asyncio.ensure_future(self._app({**scope, "admission": admission}, _never, send))
            leaving = asyncio.ensure_future(receive())  # After the body, the only message is the disconnect.
            try:
                await asyncio.wait((route, leaving), return_when=asyncio.FIRST_COMPLETED)
            finally:
                leaving.cancel()
                route.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await route

    def _check_caller(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        if self._api_key is None:
            # A web page can reach loopback through its visitor's browser, but cannot forge these two headers.
            urls = "//" + headers.get("host", "localhost"), headers.get("origin", "//localhost")
            if not all(map(_names_loopback, urls)):
                raise ApiError("without --api-key, the Host and Origin of a request must be this machine", 403)
        elif scope["path"] != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if not (scheme.lower() == "bearer" and hmac.compare_digest(key.encode("latin-1"), self._api_key.encode())):
                raise ApiError("the API key is missing or wrong", 401, code="invalid_api_key")


def _names_loopback(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname)
    except ValueError:
        return False


async def _never() -> Message:
    """The gate alone listens to the client."""
    return await asyncio.Future()


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB", 413, code="request_too_large")


async def _read_body(scope: Scope, receive: Receive, admission: Admission) -> bool:
    """False if the client has left."""
    _check_size(int(Headers(scope=scope).get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(MAX_BODY_SECONDS):
            while (message := await receive())["type"] == "http.request":
                body += message["body"]
                _check_size(len(body))
                admission.hold_bytes(len(message["body"]))
                if not message.get("more_body"):
                    admission.body = bytes(body)
                    return True
    except TimeoutError:
        raise ApiError(f"the body did not arrive within {MAX_BODY_SECONDS} seconds", 408) from None
    return False
