"""Each stated limit is met with a refusal, in one process whose memory and CPU time are capped."""

import json
import subprocess
import sys
import zipfile

import pytest
import tiny_checkpoints as tiny

from mlxq import limits

OPEN_EACH = """
import json, resource, sys
sys.modules["torch"] = None
from mlxq.tensors.checkpoint import SourceOptions
from mlxq.converters.source import open_checkpoint
from mlxq.errors import MlxqError
from mlxq.listener import Listener
from mlxq.network.build import build_network

resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
if sys.platform == "linux":
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, used + 2**30))
for source in sys.argv[1:]:
    try:
        build_network(open_checkpoint(source, SourceOptions(), Listener()), Listener())
        print(json.dumps("accepted"))
    except MlxqError as error:
        print(json.dumps(str(error)))
"""


def header(entries, length=None):
    text = entries if isinstance(entries, bytes) else json.dumps(entries).encode()
    data = (length or len(text)).to_bytes(8, "little") + text
    return lambda folder: (folder / "model.safetensors").write_bytes(data)


def tensor(shape, size):
    return header({"a": {"dtype": "F32", "shape": shape, "data_offsets": [0, size]}})


def pickled(body):
    def write(folder):
        (folder / "model.safetensors").unlink()
        with zipfile.ZipFile(folder / "m.pth", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as zip_:
            zip_.writestr("m/data.pkl", b"\x80\x04" + body() + b".")

    return write


def config(**keys):
    return lambda folder: tiny.write_json(folder / "config.json", tiny.llama(**keys)[0])


def index(where):
    def write(folder):
        (folder / "model.safetensors").rename(folder.parent / f"{folder.name}.safetensors")
        tiny.write_json(folder / tiny.INDEX, {"weight_map": where(folder)})

    return write


def sparse_config(folder):
    with (folder / "config.json").open("wb") as file:
        file.truncate(100 * limits.TEXT_FILE_BYTES)


def many_tensors(folder):
    names = ",".join(f'"{n}":""' for n in range(limits.TENSOR_COUNT + 1))
    header(f"{{{names}}}".encode())(folder)


CASES = {
    "header_size": (header(b"{}", 2**39), "declares a header"),
    "header_past_the_end": (header(b"{}", 10**7), "cut short"),
    "header_nesting": (header(b'{"a":' + b"[" * 10**6), "nested deeper"),
    "tensor_count": (many_tensors, "1,000,000 tensors"),
    "tensor_past_the_end": (tensor([2**20, 2**20], 2**42), "cut short"),
    "tensor_rank": (tensor([0] * 9, 0), "no valid shape"),
    "axis_length": (tensor([0, 2**31], 0), "no valid shape"),
    "pickle_size": (pickled(lambda: bytes(limits.PICKLE_BYTES)), "the limit"),
    "pickle_steps": (pickled(lambda: b"(" * limits.PICKLE_STEPS), "pickle operations"),
    "pickle_nesting": (pickled(lambda: b")" + b"\x85" * 10**5), "nested deeper"),
    "pickle_doubling": (pickled(lambda: b")" + b"2\x86" * 60), "unfolds"),
    "pickle_length": (pickled(lambda: b"\x8e" + (2**40).to_bytes(8, "little")), "ends early"),
    "text_size": (sparse_config, "over the limit"),
    "config_nesting": (tiny.put("config.json", '{"a":' * 70 + "1" + "}" * 70), "nested deeper"),
    "layer_count": (config(num_hidden_layers=10**9), "from 1 to 1,024"),
    "expert_count": (config(model_type="mixtral", num_local_experts=10**9), "from 0 to 4,096"),
    "width": (config(hidden_size=2**30, intermediate_size=2**30), "but the config gives"),
    "outside_by_dots": (index(lambda f: {"a": f"../{f.name}.safetensors"}), "not a file inside"),
    "outside_by_root": (index(lambda f: {"a": f"{f}.safetensors"}), "not a file inside"),
}


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    root = tmp_path_factory.mktemp("limits")
    for name, (damage, _) in CASES.items():
        tiny.save(root / name)
        damage(root / name)
    command = [sys.executable, "-c", OPEN_EACH, *(root / name for name in CASES)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return dict(zip(CASES, map(json.loads, done.stdout.splitlines()), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_past_a_limit_comes_a_refusal(name, answers):
    assert CASES[name][1] in answers[name]
