"""The port, the thread that speaks HTTP on it, and the engine behind it."""

import contextlib
import errno
import ipaddress
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from mlxq import limits
from mlxq.errors import MlxqError
from mlxq.listener import Listener
from mlxq.patches import wait_at_exit
from mlxq.runtime.messages import TemplateInputs
from mlxq.runtime.model import LoadedModel
from mlxq.runtime.options import GenerationOptions
from mlxq.runtime.wired_memory import wired_memory
from mlxq.server.app import App
from mlxq.server.service import Service

_WORKERS = 4  # that parse and tokenize
_GRACE_SECONDS = 3  # for clients to read their error, when the server stops
_REMEMBERED_WARNINGS = 256


def listen(host: str, port: int, api_key: str | None) -> socket.socket:
    """Take the port, so that a busy one is refused before the model loads."""
    if not 0 <= port < 2**16:
        raise MlxqError(f"--port must be from 0 to 65535, not {port}.")
    if api_key is not None and not (
        api_key.isascii() and api_key.isprintable() and api_key.split() == [api_key]
    ):
        raise MlxqError("The API key must be one word of ASCII letters, digits and signs.")
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        # For localhost, IPv4: clients that are given 127.0.0.1 try nothing else.
        family, *_, address = min(found, key=lambda each: each[0])
        if api_key is None and not ipaddress.ip_address(address[0]).is_loopback:
            raise MlxqError(
                f"Anyone who can reach {host} could use the model. Set a key, with --api-key or "
                "MLXQ_API_KEY."
            )
        return socket.create_server(address, family=family, backlog=128)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise MlxqError(f"Port {port} is in use. Choose another with --port.") from None
        cause = getattr(error, "strerror", "it is no host's name")
        raise MlxqError(f"Cannot listen on {host!r}, port {port}: {cause}.") from None


class Server:
    def __init__(
        self,
        port: socket.socket,
        model: LoadedModel,
        defaults: GenerationOptions,
        inputs: TemplateInputs,
        allowed_origins: Sequence[str],
        api_key: str | None,
        listener: Listener,
    ) -> None:
        self._port, self._log = port, _Log(listener)
        self._service = Service(model, defaults, inputs, self._log)
        self._workers = ThreadPoolExecutor(_WORKERS, "mlxq-request")
        config = uvicorn.Config(
            App(self._service, self._workers, allowed_origins, api_key),
            http=_Connection,
            ws="none",
            loop="asyncio",
            lifespan="off",
            log_config=None,
            log_level="critical",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=limits.REQUEST_IDLE_SECONDS,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        self._http = uvicorn.Server(config)

    @property
    def url(self) -> str:
        host, port = self._port.getsockname()[:2]
        return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"

    def run(self) -> None:
        """Run the model on this thread until `stop`. Answers under way then end with an error."""
        wait_at_exit()
        http = threading.Thread(target=self._speak_http, name="mlxq-http")
        http.start()
        try:
            with wired_memory(self._log):
                self._service.engine.run()
        finally:
            self._http.should_exit = True
            http.join()
            self._workers.shutdown(cancel_futures=True)

    def stop(self) -> None:
        self._service.engine.stop()

    def _speak_http(self) -> None:
        try:
            self._http.run([self._port])
        finally:
            self.stop()


class _Connection(H11Protocol):
    """uvicorn's own would wait for ever on headers that never end, or a response never read."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        # asyncio leaves Nagle's algorithm on for a socket that it did not make.
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._timer = self.loop.call_later(limits.REQUEST_IDLE_SECONDS, self._check, None, True)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _check(self, last_request: object, was_idle: bool) -> None:
        is_idle = self.cycle is None or self.cycle.response_complete or self.transport.is_closing()
        if is_idle and was_idle and self.cycle is last_request:
            self.transport.abort()
        self._timer = self.loop.call_later(
            limits.REQUEST_IDLE_SECONDS, self._check, self.cycle, is_idle
        )


class _Log(Listener):
    """Goes on when no one reads the log any more. Requests choose what is warned of, so few are."""

    def __init__(self, listener: Listener) -> None:
        self._listener, self._warned = listener, set[str]()

    def warn(self, message: str) -> None:
        if (message := message[:600]) not in self._warned and len(
            self._warned
        ) < _REMEMBERED_WARNINGS:
            self._warned.add(message)
            with contextlib.suppress(OSError):
                self._listener.warn(message)

    def note(self, message: str) -> None:
        with contextlib.suppress(OSError):
            self._listener.note(message)
