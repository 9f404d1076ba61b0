"""The one error type that mlxq raises."""


class MlxqError(Exception):
    """A fault that the user can act on. The message names the file and the cause."""
