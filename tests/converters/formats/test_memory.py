import tracemalloc

import mlx.core as mx
import pytest
import tiny_families as tiny

from mlxq import limits
from mlxq.converters.source import open_checkpoint
from mlxq.export.export import export
from mlxq.network.build import build_network
from mlxq.tensors.checkpoint import SourceOptions

LAYERS, WIDTH = 12, 256
LARGEST = 4 * 320 * WIDTH  # the embedding; the model is over fifty times that


def peak_of(work):
    """The most bytes that MLX and NumPy held during `work`, beyond what they held before."""
    tracemalloc.start()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    try:
        work()
        return mx.get_peak_memory() - before + tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture
def meta(source, monkeypatch):
    monkeypatch.setattr(limits, "TEXT_FILE_BYTES", 2**16)  # reserved for a read, never touched
    weights = tiny.meta_weights(WIDTH, WIDTH, kv_heads=8, layers=LAYERS)
    tiny.write_meta(source, weights, shards=2, dim=WIDTH, n_layers=LAYERS, n_kv_heads=8)
    assert sum(weight.nbytes for weight in weights.values()) > 50 * LARGEST
    return str(source)


@pytest.mark.parametrize("format_", ["hf", "llama2c", "llama2c-q8", "llama2c-u8"])
def test_reading_and_exporting_follow_the_largest_tensor(tmp_path, meta, listener, format_):
    def read(model):
        network = build_network(open_checkpoint(model, SourceOptions(), listener), listener)
        for tensor in network.weights.values():
            mx.eval(tensor.load())

    output = tmp_path / "exported"
    read(meta)  # so that imports are not counted
    assert (
        peak_of(lambda: export(meta, output, format_, SourceOptions(), False, listener))
        < 12 * LARGEST
    )
    read(str(output))
    assert peak_of(lambda: read(str(output))) < 12 * LARGEST
