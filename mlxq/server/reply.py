"""Sends a request's answers as the engine writes them, and drops them if the client leaves."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable, Iterable, Sequence
from http import HTTPStatus

from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Send

from mlxq import limits
from mlxq.server.apis.exchange import Choice, Exchange, Json
from mlxq.server.job import Finish, Job, News, Order
from mlxq.server.refusals import Refusal, as_refusal

_KEEP_ALIVE_SECONDS = 10  # of a stream, while its prompt waits or is read

_Inbox = asyncio.Queue[tuple[int, list[News]] | None]  # None when the client has left


class Reply:
    """One HTTP response. A client that stalls in reading it raises TimeoutError."""

    def __init__(self, send: Send) -> None:
        self.headers: dict[str, str] = {}
        self.status: int | None = None
        self.note = ""  # for the log
        self._send = send

    async def json(self, value: Json) -> None:
        await self.whole(json.dumps(value).encode())

    async def refuse(self, request: Request, value: Json, status: int) -> None:
        """Send an error, and discard the rest of the body: closing on it would reset the reply."""
        await self.whole(json.dumps(value).encode(), status, is_last=False)
        # Starlette raises RuntimeError for a body that has all been read.
        with contextlib.suppress(ClientDisconnect, RuntimeError, TimeoutError):
            async with asyncio.timeout(limits.REQUEST_IDLE_SECONDS):
                async for _ in request.stream():
                    pass
        await self._sent({"type": "http.response.body"})

    async def whole(self, data: bytes, status: int = HTTPStatus.OK, is_last: bool = True) -> None:
        self.headers |= {"content-type": "application/json", "content-length": str(len(data))}
        await self._start(status)
        await self._sent({"type": "http.response.body", "body": data, "more_body": not is_last})

    async def empty(self) -> None:
        await self._start(HTTPStatus.NO_CONTENT)
        await self._sent({"type": "http.response.body"})

    async def events(self, events: Iterable[str], is_last: bool = False) -> None:
        data = "".join(events).encode()
        if self.status is None:
            self.headers |= {"content-type": "text/event-stream", "cache-control": "no-cache"}
            await self._start(HTTPStatus.OK)
        await self._sent({"type": "http.response.body", "body": data, "more_body": not is_last})

    async def _start(self, status: int) -> None:
        self.status = int(status)
        headers = [(name.encode(), value.encode("latin-1")) for name, value in self.headers.items()]
        await self._sent({"type": "http.response.start", "status": self.status, "headers": headers})

    async def _sent(self, message: Message) -> None:
        async with asyncio.timeout(limits.REQUEST_IDLE_SECONDS):
            await self._send(message)


async def answer(
    exchange: Exchange,
    orders: Sequence[Order],
    receive: Receive,
    reply: Reply,
    aside: Callable[[Callable[[], bytes]], Awaitable[bytes]],
) -> None:
    inbox, service, streams = _Inbox(), exchange.service, exchange.request.body.stream
    exchange.choices = [Choice() for _ in orders]
    jobs = [
        Job(service.model, order, id(exchange), _sender(inbox, index, streams))
        for index, order in enumerate(orders)
    ]
    watcher = asyncio.create_task(_watch(receive, inbox))
    try:
        for job in jobs:
            service.engine.submit(job)
        if streams:
            await _stream(exchange, len(orders[0].prompt.ids), inbox, reply)
        else:
            while len(exchange.finishes) < len(jobs):
                index, news = await _next(inbox)
                for item in news:
                    exchange.choices[index].add(item)
            await reply.whole(await aside(lambda: json.dumps(exchange.whole()).encode()))
        reply.note = _counts(exchange.finishes)
    finally:
        watcher.cancel()
        for job in jobs:
            job.is_wanted = False


async def _stream(exchange: Exchange, prompt_tokens: int, inbox: _Inbox, reply: Reply) -> None:
    await reply.events(exchange.opening(prompt_tokens))
    try:
        while len(exchange.finishes) < len(exchange.choices):
            events: Iterable[str] = [": waiting\n\n"]
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
                    events = exchange.streamed(*await _next(inbox))
            await reply.events(events)
        await reply.events(exchange.closing(), is_last=True)
    except (ClientDisconnect, TimeoutError):
        raise
    except Exception as error:
        refusal = as_refusal(error, HTTPStatus.INTERNAL_SERVER_ERROR)
        await reply.events(exchange.failing(refusal), is_last=True)
        raise


async def _next(inbox: _Inbox) -> tuple[int, list[News]]:
    if (item := await inbox.get()) is None:
        raise ClientDisconnect
    return item


async def _watch(receive: Receive, inbox: _Inbox) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    inbox.put_nowait(None)


def _sender(inbox: _Inbox, index: int, streams: bool) -> Callable[[list[News]], None]:
    """Return what the engine's thread calls. A whole answer wakes this thread only once."""
    loop = asyncio.get_running_loop()
    held: list[News] = []

    def send(news: list[News]) -> None:
        held.extend(news)
        if streams or isinstance(news[-1], Finish | Refusal):
            loop.call_soon_threadsafe(inbox.put_nowait, (index, held.copy()))
            held.clear()

    return send


def _counts(finishes: Sequence[Finish]) -> str:
    prompt, cached = sum(f.prompt_tokens for f in finishes), sum(f.cached_tokens for f in finishes)
    return f"prompt {prompt} ({cached} cached), answer {sum(f.tokens for f in finishes)}"
