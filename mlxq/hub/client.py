"""Calling huggingface_hub: what its failures mean, which to retry, and keeping it quiet."""

import logging
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TypeVar

import httpx2
from huggingface_hub import HfApi, RepoFile, constants, get_token
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils._http import http_backoff
from huggingface_hub.utils.tqdm import disable_progress_bars

from mlxq.errors import MlxqError
from mlxq.listener import Listener
from mlxq.patches import ProcessWide, patched

T = TypeVar("T")

TIMEOUT = 10  # seconds, for a question that the Hub answers at once
SLOW_TIMEOUT = 120  # of silence, in any call for which the client sets no limit of its own
WAITS = (1, 3, 9)  # seconds before each new try
LOG_IN = "Run `hf auth login`, or set HF_TOKEN."

_PASSING_STATUSES = (408, 412, 429, 500, 502, 503, 504)  # 412: someone else committed meanwhile
_STATUS_IN_TEXT = re.compile(r"HTTP status \w+ error \((\d{3})")  # hf_xet gives only words
_WAITING = re.compile(r"(Rate limited\. Waiting|Retrying in) ([\d.]+)s")


@ProcessWide
def _silenced() -> Iterator[None]:
    with ExitStack() as stack:
        # catch_warnings would also undo the filters that other threads add meanwhile.
        warnings.filterwarnings("ignore", module="huggingface_hub")
        stack.callback(warnings.filters.remove, warnings.filters[0])  # type: ignore[attr-defined]
        for handler in logging.getLogger("huggingface_hub").handlers:
            handler.addFilter(_never)
            stack.callback(handler.removeFilter, _never)
        yield


@ProcessWide
def _without_bars() -> Iterator[None]:
    with disable_progress_bars():
        yield


@contextmanager
def explained(advice: Callable[[Exception], str], listener: Listener) -> Iterator[None]:
    """Turn the client's failures into `advice`, and silence its log, which holds signed URLs."""
    bounded = patched((httpx2.Client, "send", _with_a_timeout))
    with _silenced, bounded, _telling_of_waits(listener), progress_bars(True):
        try:
            yield
        except MlxqError:
            raise
        except Exception as error:  # the client and hf_xet raise many types, down to RuntimeError
            raise MlxqError(advice(error)) from None  # its error holds the request, and the token


def progress_bars(wanted: bool) -> AbstractContextManager[object]:
    """Hide the client's own progress bars, unless they are `wanted` and on a terminal."""
    return nullcontext() if wanted and sys.stderr.isatty() else _without_bars


def files_in(repo: str, commit: str | None) -> dict[str, RepoFile]:
    entries = HfApi().list_repo_tree(repo, recursive=True, revision=commit)
    return {entry.path: entry for entry in entries if isinstance(entry, RepoFile)}


def saved_token() -> str | None:
    """The user's token. One that cannot be sent is refused here, as the client would quote it."""
    token = get_token()
    if token and not re.fullmatch(r"[!-~]+", token):
        raise MlxqError(f"Your Hub token has a space or an odd character in it. {LOG_IN}")
    return token


def retrying(action: Callable[[], T], listener: Listener, *, first_contact: bool = False) -> T:
    """The result of `action`, tried again after faults that pass.

    At `first_contact`, no connection means that the machine is offline, and is not retried.
    """
    for wait in WAITS:
        try:
            return action()
        except Exception as error:
            if not is_passing(error) or (first_contact and is_unreachable(error)):
                raise
            listener.note(f"{why(error)} Trying again in {wait} s.")
            time.sleep(wait)
    return action()


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error, however the client wrapped it."""
    for cause in _causes(error):
        if isinstance(response := getattr(cause, "response", None), httpx2.Response):
            return response.status_code
        if match := _STATUS_IN_TEXT.search(str(cause)):
            return int(match[1])
    return None


def is_unreachable(error: BaseException) -> bool:
    kinds = (OfflineModeIsEnabled, httpx2.ConnectError, httpx2.TimeoutException, httpx2.ProxyError)
    return any(isinstance(cause, kinds) for cause in _causes(error))


def is_passing(error: BaseException) -> bool:
    if isinstance(error, MlxqError) or constants.is_offline_mode():
        return False
    if status := status_of(error):
        return status in _PASSING_STATUSES
    kinds = (httpx2.TransportError, ConnectionError, TimeoutError)
    return any(isinstance(cause, kinds) for cause in _causes(error))


def why(error: BaseException) -> str:
    """A failure in one sentence, with no token or signed URL in it."""
    if constants.is_offline_mode():
        return "The Hub is switched off by HF_HUB_OFFLINE."
    if status := status_of(error):
        said = next(filter(None, (getattr(e, "server_message", "") for e in _causes(error))), "")
        return f"The Hub answered {status}{f' ({shortened(said)})' if said else ''}."
    if is_unreachable(error):
        return "The Hub cannot be reached."
    if is_passing(error):
        return "The connection to the Hub broke."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return f"{shortened(str(error) or type(error).__name__)}."


def shortened(said: str) -> str:
    """What a server or the client said, fit to print."""
    if token := get_token():
        said = said.replace(token, "[token]")
    return " ".join(re.sub(r"(?<=\w)\?\S+=\S+", "", said).split())[:300].rstrip(".")


def _never(record: logging.LogRecord) -> bool:
    return False


def _with_a_timeout(session: httpx2.Client, request: httpx2.Request, **_: object) -> None:
    """Most of the client's calls would wait for ever on a server that is silent."""
    limits = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {kind: limit or SLOW_TIMEOUT for kind, limit in limits.items()}


@contextmanager
def _telling_of_waits(listener: Listener) -> Iterator[None]:
    """The client only logs that it is about to sleep, which a rate limit makes minutes."""

    def tell(record: logging.LogRecord) -> bool:
        if wait := _WAITING.match(record.getMessage()):
            cause = (
                "limits the rate of requests" if wait[1].startswith("Rate") else "did not answer"
            )
            listener.note(f"The Hub {cause}. Waiting {float(wait[2]):.0f} s.")
        return True

    logger = logging.getLogger(http_backoff.__module__)
    logger.addFilter(tell)
    try:
        yield
    finally:
        logger.removeFilter(tell)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
