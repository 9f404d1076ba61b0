"""Errors that carry an HTTP status."""

from http import HTTPStatus

from mlxq.errors import MlxqError, cause_of


class Refusal(MlxqError):
    """An error with another status than 400, or with a code that clients act on."""

    def __init__(self, status: HTTPStatus, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def stopping() -> Refusal:
    return Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "The server is stopping.")


def too_long(message: str) -> Refusal:
    return Refusal(HTTPStatus.BAD_REQUEST, message, "context_length_exceeded")


def too_large(what: str, limit: int, unit: str = "bytes") -> Refusal:
    message = f"{what} is over the limit of {limit:,} {unit}."
    return Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)


def as_refusal(error: Exception, status: HTTPStatus) -> Refusal:
    """Return `error` with `status` if it is ours and has none, and with 500 if it is not ours."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, MlxqError):
        return Refusal(status, str(error))
    return Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, cause_of(error))
