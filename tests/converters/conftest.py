import mlx.core as mx
import numpy as np
import pytest

from mlxq.converters.source import open_checkpoint
from mlxq.network.build import build_network
from mlxq.tensors.checkpoint import SourceOptions


@pytest.fixture(autouse=True)
def without_compiling():
    """On a CPU, mx.compile runs a C++ compiler for each new kernel, which takes seconds."""
    mx.disable_compile()
    yield
    mx.enable_compile()


@pytest.fixture
def read(listener):
    """A source's network, with every weight loaded into its model."""

    def call(source, **options):
        checkpoint = open_checkpoint(str(source), SourceOptions(**options), listener)
        network = build_network(checkpoint, listener)
        network.model.load_weights([(name, t.load()) for name, t in network.weights.items()])
        return network

    return call


@pytest.fixture
def weights(read):
    """A source's weights as float32 NumPy arrays."""

    def call(source, **options):
        tensors = read(source, **options).weights
        return {name: np.asarray(t.load().astype(mx.float32)) for name, t in tensors.items()}

    return call
