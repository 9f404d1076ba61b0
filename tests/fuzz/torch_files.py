"""torch.save's files: a whole zip, a whole legacy file, or the pickle inside a sound zip."""

import argparse
import io
import zipfile

import mlx.core as mx

from mlxq.converters.torch_file import read_torch, state_dict_in

_PICKLE = b"PICKLE"
_entries = {}


def seeds(folder):
    import torch

    grid = torch.arange(12.0).reshape(3, 4)
    tensors = {"a.weight": grid, "b.weight": grid.T[1:], "c": torch.nn.Parameter(grid.bfloat16())}
    saved = {"model": tensors, "args": argparse.Namespace(rate=0.1, steps=[1, 2**70], tags={"x"})}
    found = []
    for protocol in (2, 4):
        for is_zip in (False, True):
            file = io.BytesIO()
            torch.save(saved, file, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
            found.append(file.getvalue())
        with zipfile.ZipFile(file) as archive:
            _entries.update({name: archive.read(name) for name in archive.namelist()})
        found.append(_PICKLE + _entries.pop("archive/data.pkl"))
    return found


def parse(data, folder):
    path = folder / "model.pth"
    if data.startswith(_PICKLE):  # or the archive's checksum would stop every change to it
        with zipfile.ZipFile(path, "w") as archive:
            for name, entry in {"archive/data.pkl": data[len(_PICKLE) :], **_entries}.items():
                archive.writestr(name, entry)
    else:
        path.write_bytes(data)
    for tensor in state_dict_in(read_torch(path), path).values():
        array = tensor.load()
        mx.eval(array)
        assert (array.shape, array.dtype) == (tensor.shape, tensor.dtype)
