"""torch.save's files, safetensors, and the JSON files of a Hugging Face folder."""

import json
import shutil
import zipfile
from pathlib import Path

import mlx.core as mx
import tiny_checkpoints as tiny
from fuzzing import Target

from mlxq.converters.containers.safetensors_file import read_safetensors
from mlxq.converters.containers.torch_file import read_torch, state_dict_in
from mlxq.converters.source import open_checkpoint
from mlxq.listener import Quiet
from mlxq.network.build import build_network
from mlxq.tensors.checkpoint import SourceOptions

SEEDS = Path(__file__).with_name("seeds")  # written by torch.save: views, a Parameter, an object
HEADER = {
    "__metadata__": {"format": "pt"},
    "a": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]},
    "b": {"dtype": "BF16", "shape": [], "data_offsets": [24, 26]},
    "c": {"dtype": "F8_E4M3", "shape": [1, 2, 3], "data_offsets": [26, 32]},
    "d": {"dtype": "F64", "shape": [0, 5], "data_offsets": [32, 32]},
    "e": {"dtype": "BOOL", "shape": [8], "data_offsets": [32, 40]},
}


def load_all(tensors):
    for tensor in tensors.values():
        array = tensor.load()
        mx.eval(array)
        assert (array.shape, array.dtype) == (tensor.shape, tensor.dtype)


def write_torch_files(folder):
    for seed in SEEDS.glob("*.pth"):
        shutil.copy(seed, folder)
        if zipfile.is_zipfile(seed):
            with zipfile.ZipFile(seed) as archive:
                (folder / f"{seed.stem}.pkl").write_bytes(archive.read(f"{seed.stem}/data.pkl"))


def read_torch_file(path):
    if path.suffix == ".pkl":  # into a sound archive, or its checksum would stop every change
        pickled, path = path.read_bytes(), path.with_suffix(".zip")
        with zipfile.ZipFile(path.with_suffix(".pth")) as old, zipfile.ZipFile(path, "w") as new:
            for name in old.namelist():
                new.writestr(name, pickled if name.endswith("data.pkl") else old.read(name))
    load_all(state_dict_in(read_torch(path), path))


def with_header(header):
    return len(header).to_bytes(8, "little") + header + bytes(range(40))


def write_safetensors_files(folder):
    (folder / "header.json").write_text(json.dumps(HEADER))
    (folder / "whole.safetensors").write_bytes(with_header(json.dumps(HEADER).encode()))


def read_safetensors_file(path):
    if path.suffix == ".json":
        header, path = path.read_bytes(), path.with_suffix(".safetensors")
        path.write_bytes(with_header(header))
    load_all(read_safetensors(path))


def write_folders(folder):
    rope = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 2.0}
    tiny.save(folder / "src", tiny.llama(rope_parameters=rope), shards=2)
    tiny.write_json(folder / "src/generation_config.json", {"eos_token_id": [1, 2]})
    tiny.lora(folder / "src")
    tiny.save(folder / "gpt2", tiny.gpt2())
    tiny.save(folder / "mlx", tiny.quantized())


def read_folder(path):
    source, options = path.parent, SourceOptions()
    if source.name == "adapter":
        source, options = source.with_name("src"), SourceOptions(adapter=source)
    network = build_network(open_checkpoint(str(source), options, Quiet()), Quiet())
    network.model.load_weights([(name, t.load()) for name, t in network.weights.items()])
    mx.eval(network.model(mx.array([[0]])))


FOLDER_FILES = ("config.json", "*.index.json", "generation_config.json", "adapter_*")
TARGETS = {
    "torch": Target(write_torch_files, read_torch_file),
    "safetensors": Target(write_safetensors_files, read_safetensors_file),
    "huggingface": Target(write_folders, read_folder, FOLDER_FILES),
}
