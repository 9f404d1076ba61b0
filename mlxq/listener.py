"""How the library tells its caller what is happening, without printing."""

import warnings

# The tasks of scoring, which are also steps of a conversion.
WEIGHING = "Weighing each layer"
RUNNING_SOURCE, RUNNING_MODEL = "Running the source", "Running the model"
COMPARING, LOOKING = "Comparing predictions", "Looking at pictures"


class Listener:
    """Receives warnings, notes and progress. Subclass it to show them."""

    def warn(self, message: str) -> None:
        """The work goes on, but the result may not be what the user expects."""
        warnings.warn(message, stacklevel=2)

    def note(self, message: str) -> None:
        """A fact worth a line, such as the back end in use."""

    def progress(self, task: str, done: int, total: int) -> None:
        """`done` of `total` units of `task` are finished; the task ends when they are equal."""

    def overall(self, step: str, done: float) -> None:
        """A conversion is at `step`, and about the fraction `done` of its time has passed."""


class Quiet(Listener):
    """Passes on progress alone, for work whose warnings were given already or do not apply."""

    def __init__(self, listener: Listener | None = None) -> None:
        self._listener = listener or Listener()

    def warn(self, message: str) -> None:
        pass

    def progress(self, task: str, done: int, total: int) -> None:
        self._listener.progress(task, done, total)
