"""A safetensors file: whole, or its header with the length put right."""

import json

import mlx.core as mx

from mlxq.converters.safetensors_file import read_safetensors

_HEADER = {
    "__metadata__": {"format": "pt"},
    "a": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]},
    "b": {"dtype": "BF16", "shape": [], "data_offsets": [24, 26]},
    "c": {"dtype": "F8_E4M3", "shape": [1, 2, 3], "data_offsets": [26, 32]},
    "d": {"dtype": "F64", "shape": [0, 5], "data_offsets": [32, 32]},
    "e": {"dtype": "BOOL", "shape": [8], "data_offsets": [32, 40]},
}


def _file(header):
    return len(header).to_bytes(8, "little") + header + bytes(range(40))


def seeds(folder):
    header = json.dumps(_HEADER).encode()
    return [header, _file(header)]


def parse(data, folder):
    path = folder / "model.safetensors"
    path.write_bytes(_file(data) if data.startswith(b"{") else data)
    for tensor in read_safetensors(path).values():
        array = tensor.load()
        mx.eval(array)
        assert (array.shape, array.dtype) == (tensor.shape, tensor.dtype)
