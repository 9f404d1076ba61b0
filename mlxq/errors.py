"""The one error type that mlxq raises."""


class MlxqError(Exception):
    """A fault that the user can act on. The message names the file and the cause."""


class DamagedModel(MlxqError):
    """The source's own values are unusable, so no second try with it can succeed."""


# What MLX and a model's class raise when a config is inconsistent, or the GPU runs out.
MODEL_FAULTS = (ValueError, TypeError, AttributeError, IndexError, RuntimeError)
