"""Recent responses, in memory, for clients of the Responses API that send back only their ids."""

import json
import threading
from collections import OrderedDict
from http import HTTPStatus
from typing import Any

from mlxq import limits
from mlxq.server.refusals import Refusal

_ENTRY_BYTES = 200  # beside its text


class ResponseStore:
    def __init__(self) -> None:
        self._texts: OrderedDict[str, str] = OrderedDict()  # the least recently used first
        self._bytes, self._lock = 0, threading.Lock()

    def put(self, key: str, items: list[Any]) -> None:
        text = json.dumps(items)
        with self._lock:
            self._texts[key] = text
            self._bytes += len(text) + _ENTRY_BYTES
            while self._bytes > limits.STORED_RESPONSE_BYTES:
                self._bytes -= len(self._texts.popitem(last=False)[1]) + _ENTRY_BYTES

    def get(self, key: str) -> str:
        """Return the items under a response's or an item's id, as JSON."""
        with self._lock:
            if key in self._texts:
                self._texts.move_to_end(key)
                return self._texts[key]
        message = f"The server no longer has {key!r:.80}. Send the whole conversation as input."
        raise Refusal(HTTPStatus.NOT_FOUND, message, "previous_response_not_found")
