"""The port, and the model behind it."""

import contextlib
import errno
import functools
import ipaddress
import socket
import socketserver
import threading
from collections.abc import Iterator, Sequence

from mlxq import limits
from mlxq.errors import MlxqError
from mlxq.listener import Listener
from mlxq.models.server_bridge import Markup, Worker
from mlxq.patches import wait_at_exit
from mlxq.runtime.messages import TemplateInputs
from mlxq.runtime.model import LoadedModel
from mlxq.runtime.options import GenerationOptions
from mlxq.server.handler import Handler
from mlxq.server.reply import Service


class Server(socketserver.ThreadingTCPServer):
    """Takes its port at once, so that a busy one is refused before the model loads."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 128

    def __init__(self, host: str, port: int) -> None:
        if not 0 <= port < 2**16:
            raise MlxqError(f"--port must be from 0 to 65535, not {port}.")
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            # For localhost, IPv4: clients that are given 127.0.0.1 try nothing else.
            self.address_family, *_, address = min(found, key=lambda each: each[0])
            super().__init__(address, socketserver.BaseRequestHandler)  # type: ignore[arg-type]
        except (OSError, UnicodeError) as error:
            if getattr(error, "errno", None) == errno.EADDRINUSE:
                raise MlxqError(f"Port {port} is in use. Choose another with --port.") from None
            cause = getattr(error, "strerror", "it is no host's name")
            raise MlxqError(f"Cannot listen on {host!r}, port {port}: {cause}.") from None

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.socket.getsockname()[0]).is_loopback

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"

    @contextlib.contextmanager
    def answering(
        self,
        model: LoadedModel,
        defaults: GenerationOptions,
        inputs: TemplateInputs,
        allowed_origins: Sequence[str],
        listener: Listener,
    ) -> Iterator[None]:
        """Have `model` answer while `serve_forever` runs. Leaving ends the answer under way."""
        inputs.check(model.tokenizer, listener)
        markup = Markup(model.tokenizer.backend, model.name)
        service = Service(model, markup, defaults, inputs, listener)
        places = threading.Semaphore(limits.REQUESTS_AT_ONCE)
        wait_at_exit()
        worker = Worker(model.network, list(allowed_origins))
        try:
            self.RequestHandlerClass = functools.partial(Handler, service, worker, places)
            yield
        finally:
            worker.stop_and_join()
