import functools

import pytest
from tiny_multimodal import draw_circle, save_seeing

import mlxq


@pytest.fixture(scope="session")
def circle(tmp_path_factory):
    return draw_circle(tmp_path_factory.mktemp("picture") / "circle.png")


@pytest.fixture(scope="session")
def source_of(tmp_path_factory):
    return functools.cache(lambda family: save_seeing(family, tmp_path_factory.mktemp(family)))


class Strict(mlxq.Listener):
    def warn(self, message):
        pytest.fail(message)


@pytest.fixture(scope="session")
def folder_of(source_of, tmp_path_factory):
    """The family at 8 bits, converted without a warning."""

    @functools.cache
    def convert(family):
        output = tmp_path_factory.mktemp("converted") / family
        settings = {"bits": 8, "group_size": 32, "calibration_tokens": 256, "dtype": "float32"}
        return mlxq.convert(source_of(family), output, **settings, listener=Strict())

    return convert
