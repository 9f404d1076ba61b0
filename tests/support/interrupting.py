"""Stopping a conversion after some of its layers."""

import pytest

import mlxq


class Interrupter(mlxq.Listener):
    def __init__(self, after):
        self.after, self.notes, self.warnings, self.quantized = after, [], [], 0

    def warn(self, message):
        self.warnings.append(message)

    def note(self, message):
        self.notes.append(message)

    def progress(self, task, done, total):
        self.quantized += task == "Quantizing"
        if task == "Quantizing" and done == self.after:
            raise KeyboardInterrupt


def interrupt(source, out, after, **options):
    with pytest.raises(KeyboardInterrupt):
        mlxq.convert(source, out, listener=Interrupter(after), **options)
