import json
from itertools import count

import mlx.core as mx
import pytest


@pytest.fixture(autouse=True)
def uncompiled(monkeypatch):
    """On a CPU, mx.compile spends seconds in a C++ compiler."""
    monkeypatch.setenv("MLX_DISABLE_COMPILE", "1")
    mx.disable_compile()
    yield
    mx.enable_compile()


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def convert(cli, tmp_path):
    """Convert, by default to unquantized float32. Returns the folder; `.err` has the warnings."""
    numbers = count()

    def call(source, *flags, quantize=False):
        folder = tmp_path / f"converted-{next(numbers)}"
        exact = () if quantize else ("--no-quantize", "--dtype", "float32")
        result = cli("convert", source, "-o", folder, *exact, *flags)
        assert result.status == 0, result.err
        call.err = result.err
        return folder

    return call


@pytest.fixture
def refusal(cli, tmp_path):
    """The one error of a conversion that must fail and leave nothing behind."""

    def call(source, *flags):
        before = set(tmp_path.iterdir())
        result = cli("convert", source, "-o", tmp_path / "refused", "--no-quantize", *flags)
        errors = [line for line in result.err.splitlines() if line.startswith("error: ")]
        assert (result.status, len(errors)) == (1, 1), result.err
        assert set(tmp_path.iterdir()) == before
        return errors[0]

    return call


@pytest.fixture
def inspect(cli):
    def call(source, *flags):
        result = cli("inspect", source, "--json", *flags)
        assert result.status == 0, result.err
        return json.loads(result.out)

    return call


@pytest.fixture
def generate(cli):
    """The text and tokens of a greedy generation."""

    def call(folder, prompt, count):
        flags = ("--prompt", prompt, "--max-tokens", count, "--temp", 0, "--raw", "--json")
        result = cli("generate", folder, *flags)
        assert result.status == 0, result.err
        return json.loads(result.out)

    return call
