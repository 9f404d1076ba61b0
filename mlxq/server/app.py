"""The routes, and the guards before them."""

import asyncio
import contextlib
import hmac
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from http import HTTPStatus
from typing import Any, TypeVar

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from mlxq import limits
from mlxq.errors import system_faults
from mlxq.server.apis.chat_completions import ChatCompletions
from mlxq.server.apis.completions import Completions
from mlxq.server.apis.exchange import Exchange, Json
from mlxq.server.apis.messages import Messages
from mlxq.server.apis.responses import Responses
from mlxq.server.refusals import Refusal, as_refusal, too_large
from mlxq.server.reply import Reply, answer
from mlxq.server.request import parse_body
from mlxq.server.service import Service

T = TypeVar("T")

_COUNT_TOKENS = "/v1/messages/count_tokens"
_APIS: dict[str, type[Exchange]] = {
    "/v1/chat/completions": ChatCompletions,
    "/chat/completions": ChatCompletions,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
    _COUNT_TOKENS: Messages,
}
_HEALTH = ("/health", "")


class App:
    """An ASGI application. Whatever takes long runs in `workers`, and never on its own thread."""

    def __init__(
        self, service: Service, workers: Executor, origins: Sequence[str], api_key: str | None
    ) -> None:
        self._service, self._workers = service, workers
        self._origins, self._api_key = origins, api_key
        self._started, self._under_way = int(time.time()), 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, reply = Request(scope, receive), Reply(send)
        route = scope["path"].rstrip("/")
        try:
            await self._dispatch(request, route, reply)
        except (ClientDisconnect, TimeoutError):
            reply.note = "the client left or stalled"
        except Exception as error:
            refusal = as_refusal(error, HTTPStatus.BAD_REQUEST)
            reply.note = str(refusal)
            if reply.status is None:
                body = _APIS.get(route, Exchange).error(refusal)
                await reply.refuse(request, body, refusal.status)
        path, note = scope["raw_path"].decode("latin-1"), " ".join(reply.note[:600].split())
        self._service.listener.note(
            f"{request.method} {path:.200} {reply.status or '-'} {note}".rstrip()
        )

    async def _dispatch(self, request: Request, route: str, reply: Reply) -> None:
        reply.headers |= self._cors_headers(request.headers)
        is_read = request.method in ("GET", "HEAD")
        if request.method == "OPTIONS":  # a browser sends no key with it
            return await reply.empty()
        if is_read and route in _HEALTH:
            running, waiting = self._service.engine.load
            return await reply.json({"status": "ok", "running": running, "waiting": waiting})
        self._check_key(request.headers)
        if is_read and route == "/v1/models":
            return await reply.json({"object": "list", "data": [self._model()], "has_more": False})
        if is_read and route.startswith("/v1/models/"):
            self._service.check_model(route.removeprefix("/v1/models/"))
            return await reply.json(self._model())
        if request.method == "POST" and route in _APIS:
            with self._place_in_line():
                return await self._post(request, route, reply)
        raise Refusal(
            HTTPStatus.NOT_FOUND,
            f"There is no {request.method} {route:.80}. There are POST /v1/chat/completions, "
            "/v1/completions, /v1/responses and /v1/messages, and GET /v1/models.",
        )

    async def _post(self, request: Request, route: str, reply: Reply) -> None:
        service, data = self._service, await _read_body(request)
        exchange = await self._aside(lambda: _APIS[route](parse_body(data), service))
        size, data = len(data), b""
        if route == _COUNT_TOKENS:
            (prompt,) = await self._aside(lambda: service.prompts(exchange.request, size))
            return await reply.json({"input_tokens": len(prompt.ids)})
        orders = await self._aside(lambda: service.orders(exchange.request, size))
        return await answer(exchange, orders, request.receive, reply, self._aside)

    async def _aside(self, work: Callable[[], T]) -> T:
        def guarded() -> T:
            with system_faults():
                return work()

        return await asyncio.get_running_loop().run_in_executor(self._workers, guarded)

    def _model(self) -> Json:
        """Return the model as both OpenAI and Anthropic describe one."""
        name, date = self._service.model.name, time.strftime("%FT%TZ", time.gmtime(self._started))
        listed: dict[str, Any] = {"id": name, "max_model_len": self._service.positions}
        listed |= {"object": "model", "created": self._started, "owned_by": "mlxq"}
        listed |= {"type": "model", "created_at": date, "display_name": name}
        return listed | {"lifecycle": "active"}

    def _cors_headers(self, headers: Headers) -> dict[str, str]:
        """Any page can make a browser send a request here, but it cannot hide its origin."""
        if (origin := headers.get("origin")) is None:
            return {}
        if origin not in self._origins and "*" not in self._origins:
            raise Refusal(
                HTTPStatus.FORBIDDEN,
                f"Pages from {origin:.200} may not use this server. See --allowed-origins.",
            )
        return {
            "access-control-allow-origin": origin,
            "access-control-allow-methods": "GET, HEAD, POST",
            "access-control-allow-headers": headers.get("access-control-request-headers", "*"),
            "vary": "Origin",
        }

    def _check_key(self, headers: Headers) -> None:
        if self._api_key is None:
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (
            token.strip() if scheme.lower() == "bearer" else "",
            headers.get("x-api-key", ""),
        )
        if not any(
            hmac.compare_digest(k.encode("latin-1"), self._api_key.encode()) for k in offered
        ):
            message = "The API key is missing or wrong. Send the one that the server was given."
            raise Refusal(HTTPStatus.UNAUTHORIZED, message, "invalid_api_key")

    @contextlib.contextmanager
    def _place_in_line(self) -> Iterator[None]:
        if self._under_way >= limits.REQUESTS_AT_ONCE:
            message = f"{limits.REQUESTS_AT_ONCE} requests are under way. Try again later."
            raise Refusal(HTTPStatus.TOO_MANY_REQUESTS, message)
        self._under_way += 1
        try:
            yield
        finally:
            self._under_way -= 1


async def _read_body(request: Request) -> bytes:
    oversized = too_large("The request", limits.REQUEST_BYTES)
    if int(request.headers.get("content-length", 0)) > limits.REQUEST_BYTES:
        raise oversized
    data, chunks = bytearray(), request.stream()
    while True:
        try:
            chunk = await asyncio.wait_for(anext(chunks, None), limits.REQUEST_IDLE_SECONDS)
        except TimeoutError:
            raise Refusal(HTTPStatus.REQUEST_TIMEOUT, "The request's body did not come.") from None
        if chunk is None:
            return bytes(data)
        data += chunk
        if len(data) > limits.REQUEST_BYTES:
            raise oversized
