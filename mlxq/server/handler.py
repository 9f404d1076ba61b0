"""mlx-lm's handler of requests, held to one model and to limits, with errors in OpenAI's form."""

import contextlib
import io
import json
import selectors
import socket
import threading
import time
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import PurePath
from typing import Any
from urllib.parse import unquote

from mlxq import limits
from mlxq.errors import MlxqError, cause_of
from mlxq.models import server_bridge
from mlxq.models.server_bridge import Abandoned, Failed, Job, Worker
from mlxq.server.reply import Reply, Service
from mlxq.server.requests import ANY_MODEL, Refusal, read_request
from mlxq.server.steering import Scored
from mlxq.version import __version__

_IS_CHAT = {"/v1/chat/completions": True, "/chat/completions": True, "/v1/completions": False}
_LINGER_SECONDS = 5


class Handler(server_bridge.Handler):
    timeout = limits.REQUEST_IDLE_SECONDS

    def __init__(
        self, service: Service, worker: Worker, places: threading.Semaphore, *connection: Any
    ) -> None:
        self._service, self._places = service, places
        self._has_responded = self._has_called = self._has_named_role = False
        self._reply: Reply | None = None
        super().__init__(worker, *connection, system_fingerprint=f"mlxq-{__version__}")

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError, TimeoutError):  # the client has gone
            super().handle()

    def do_OPTIONS(self) -> None:
        with self._errors_sent():
            self._check_origin()
            self.send_json_headers(HTTPStatus.NO_CONTENT)
            # Browsers do not count this one under mlx-lm's "*", and OpenAI's clients send it.
            self.send_header("Access-Control-Allow-Headers", "Authorization")
            self.end_headers()

    def do_GET(self) -> None:
        with self._errors_sent():
            self._check_origin()
            name = self._service.model.name
            model = {"id": name, "object": "model", "created": self.created, "owned_by": "mlxq"}
            if self._route == "/health":
                self.handle_health_check()  # type: ignore[no-untyped-call]
            elif self._route == "/v1/models":
                self._send_json(HTTPStatus.OK, {"object": "list", "data": [model]})
            elif self._route.startswith("/v1/models/"):
                self._check_model(unquote(self._route.removeprefix("/v1/models/")))
                self._send_json(HTTPStatus.OK, model)
            else:
                raise self._no_route()

    def do_POST(self) -> None:
        with self._errors_sent(), self._place_in_line():
            self._check_origin()
            if self._route not in _IS_CHAT:
                raise self._no_route()
            request = read_request(self._read_body(), _IS_CHAT[self._route], self._service.defaults)
            self._check_model(request.model)
            self._reply = Reply(self._service, request, self._is_connected)
            # mlx-lm reads the body itself. It gets only what shapes the response.
            shape = {"stream": request.streams, "model": self._service.model.name}
            shape |= {"stream_options": {"include_usage": request.ends_with_usage}}
            data = json.dumps({**shape, "messages": [], "prompt": ""}).encode()
            self.rfile.close()
            self.path, self.rfile = self._route, io.BytesIO(data)
            self.headers.replace_header("Content-Length", str(len(data)))
            super().do_POST()  # type: ignore[no-untyped-call]

    def do_PUT(self) -> None:
        with self._errors_sent():
            raise self._no_route()

    do_DELETE = do_PATCH = do_PUT

    def handle_completion(self, request: Any, stop_words: list[str]) -> None:
        assert self._reply
        asked = self._reply.request
        job: Any = Job(self._reply.run, asked.inputs.tools, asked.streams)
        super().handle_completion(job, stop_words)

    def generate_response(self, text: str, finish_reason: Any, *rest: Any, **parts: Any) -> Any:
        """Return mlx-lm's response or chunk, with what only the reply knows."""
        assert self._reply and self._reply.generation
        unread = self._reply.unread_calls
        text, unread[:] = text + "".join(unread), []
        self._has_called |= bool(parts.get("tool_calls"))
        if finish_reason:
            ending = "tool_calls" if self._has_called else "stop"
            finish_reason = ending if self._reply.generation.finish_reason == "stop" else "length"
        response = super().generate_response(text, finish_reason, *rest, **parts)
        if self._has_named_role:  # clients join the chunks' fields, into "assistantassistant"
            response["choices"][0].get("delta", {}).pop("role", None)
        self._has_named_role = True
        if "usage" in response:
            response["usage"] = self._usage()
        if self._reply.request.steering.top_logprobs is not None:
            response["choices"][0]["logprobs"] = self._logprobs(self._reply)
        return response

    def completion_usage_response(self, *counts: Any, **named: Any) -> Any:
        response = super().completion_usage_response(*counts, **named)
        return response | {"object": self.object_type, "usage": self._usage()}

    def end_headers(self) -> None:
        self._has_responded = True
        super().end_headers()

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        self.log_message("%.200s %s", self.requestline, code)

    def log_message(self, format: str, *args: Any) -> None:
        self._service.listener.note(format % args)

    @property
    def _route(self) -> str:
        return self.path.partition("?")[0].rstrip("/")

    def _no_route(self) -> Refusal:
        return Refusal(
            HTTPStatus.NOT_FOUND,
            f"There is no {self.command} {self.path:.80}. There are POST /v1/chat/completions, "
            "POST /v1/completions and GET /v1/models.",
        )

    def _check_origin(self) -> None:
        """Any page can make a browser send a request here, but it cannot hide its origin."""
        origin, allowed = (
            self.headers.get("Origin"),
            self.response_generator.cli_args.allowed_origins,
        )
        if origin is not None and origin not in allowed and "*" not in allowed:
            raise Refusal(
                HTTPStatus.FORBIDDEN,
                f"Pages from {origin:.200} may not use this server. See --allowed-origins.",
            )

    def _check_model(self, asked: str) -> None:
        name = self._service.model.name
        if asked not in (name, name.rstrip("/"), PurePath(name).name, ANY_MODEL, ""):
            message = f"This server has only the model {name!r}, and not {asked!r:.200}."
            raise Refusal(HTTPStatus.NOT_FOUND, message, "model_not_found")

    @contextlib.contextmanager
    def _place_in_line(self) -> Iterator[None]:
        if not self._places.acquire(blocking=False):
            message = f"{limits.REQUESTS_AT_ONCE} requests are under way. Try again later."
            raise Refusal(HTTPStatus.TOO_MANY_REQUESTS, message)
        try:
            yield
        finally:
            self._places.release()

    def _read_body(self) -> bytes:
        stated = self.headers.get("Content-Length", "").strip()
        if not stated.isdecimal():
            raise Refusal(HTTPStatus.LENGTH_REQUIRED, "Content-Length must be a number of bytes.")
        if float(stated) > limits.REQUEST_BYTES:  # `int` refuses thousands of digits
            message = f"The request is over the limit of {limits.REQUEST_BYTES:,} bytes."
            raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
        return self.rfile.read(int(float(stated)))

    def _is_connected(self) -> bool:
        """A client that waits for a whole answer is written nothing, so no write would fail."""
        with contextlib.suppress(OSError, ValueError), selectors.DefaultSelector() as selector:
            selector.register(self.connection, selectors.EVENT_READ)
            return not selector.select(0) or bool(self.connection.recv(1, socket.MSG_PEEK))
        return False

    @contextlib.contextmanager
    def _errors_sent(self) -> Iterator[None]:
        try:
            yield
        except Failed as failed:
            self._send_error(failed.error)
        except (ConnectionError, TimeoutError):
            raise
        except Exception as error:
            self._send_error(error)

    def _send_error(self, error: Exception) -> None:
        status, code, message = HTTPStatus.INTERNAL_SERVER_ERROR, None, str(error)
        if isinstance(error, Refusal):
            status, code = error.status, error.code
        elif isinstance(error, Abandoned):
            status = HTTPStatus.SERVICE_UNAVAILABLE
        elif not isinstance(error, MlxqError):
            message = cause_of(error)
        elif not (self._reply and self._reply.generation):
            status = HTTPStatus.BAD_REQUEST
        kind = "invalid_request_error" if status < 500 else "server_error"
        body = {"error": {"message": message, "type": kind, "param": None, "code": code}}
        self.log_message("%.600s", message)
        if self._has_responded:
            self.wfile.write(f"data: {json.dumps(body)}\n\n".encode())
        else:
            self._send_json(status, body)
        self._linger()

    def _send_json(self, status: HTTPStatus, value: object) -> None:
        data = json.dumps(value).encode()
        self.send_json_headers(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def _linger(self) -> None:
        """Discard what the client still sends. Closing on it would reset away the response."""
        deadline = time.monotonic() + _LINGER_SECONDS
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_WR)
            self.connection.settimeout(_LINGER_SECONDS)
            while self.connection.recv(2**20) and time.monotonic() < deadline:
                pass

    def _usage(self) -> dict[str, Any]:
        assert self._reply and self._reply.generation
        generation = self._reply.generation
        return {
            "prompt_tokens": generation.prompt_tokens,
            "completion_tokens": len(generation.tokens),
            "total_tokens": generation.prompt_tokens + len(generation.tokens),
            "prompt_tokens_details": {"cached_tokens": generation.reused_tokens},
        }

    def _logprobs(self, reply: Reply) -> dict[str, Any]:
        def entry(scored: Scored) -> dict[str, Any]:
            text = self._service.model.tokenizer.decode([scored[0]])
            return {"id": scored[0], "token": text, "logprob": scored[1], "bytes": None}

        rows = [entry(own) | {"top_logprobs": [*map(entry, top)]} for own, top in reply.logprobs]
        if reply.request.is_chat:
            return {"content": rows}
        return {
            "tokens": [row["token"] for row in rows],
            "token_logprobs": [row["logprob"] for row in rows],
            "top_logprobs": [
                {e["token"]: e["logprob"] for e in row["top_logprobs"]} for row in rows
            ],
        }
