import shutil
import socket
import ssl

import huggingface_hub
import pytest
import tiny_checkpoints
from fake_hub import TOKEN, FakeHub
from huggingface_hub import constants
from huggingface_hub.utils._xet import abort_xet_session

from mlxq.cli.app import run
from mlxq.hub import client


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """A fresh Hub on loopback, with its own token and cache, and no way to any other server."""
    with FakeHub() as hub:
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_TOKEN_PATH": str(tmp_path / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
        monkeypatch.setenv("HF_XET_TELEMETRY_ENABLED", "false")
        monkeypatch.setenv("HF_XET_CLIENT_RETRY_BASE_DELAY", "1ms")
        monkeypatch.setattr(client, "WAITS", (0, 0, 0))
        monkeypatch.setattr("huggingface_hub.utils._http.time", NoWaiting())
        monkeypatch.setattr("huggingface_hub.file_download.time", NoWaiting())
        monkeypatch.setattr("httpx2._transports.default.create_ssl_context", trust_nobody)
        confine(monkeypatch, hub)
        huggingface_hub.close_session()
        yield hub
        huggingface_hub.close_session()
        abort_xet_session()


class NoWaiting:
    def sleep(self, seconds):
        pass


def trust_nobody(**_):
    """Loading the system's certificates would take most of a test's time."""
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def confine(monkeypatch, hub):
    """Python may look up and connect to the fake alone. hf_xet, in Rust, gets it as its proxy."""
    connect, look_up = socket.socket.connect, socket.getaddrinfo

    def check(address):
        if tuple(address[:2]) != hub.server_address:
            pytest.fail(f"a test tried to reach {address}")

    def guarded_connect(self, address):
        check(address)
        return connect(self, address)

    def guarded_look_up(*address, **options):
        check(address)
        return look_up(*address, **options)

    monkeypatch.setattr(socket.socket, "connect", guarded_connect)
    monkeypatch.setattr(socket, "getaddrinfo", guarded_look_up)
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        value = "127.0.0.1" if name == "no_proxy" else hub.url
        monkeypatch.setenv(name, value)
        monkeypatch.setenv(name.upper(), value)


@pytest.fixture(params=["lfs", "xet"])
def transfer(request, hub, monkeypatch):
    """Each of the client's two ways to send weights. Gives the pattern of its requests."""
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", request.param == "lfs")
    return {"lfs": "PUT /storage/", "xet": "POST /v1/xorbs/"}[request.param]


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub") / "tiny"
    tiny_checkpoints.save(folder, tiny_checkpoints.llama())
    (folder / "README.md").write_text("---\nlicense: apache-2.0\nlanguage: [en, fr]\n---\nTiny.\n")
    (folder / "LICENSE").write_text("The licence.\n")
    (folder / "NOTICE").write_text("The notice.\n")
    return folder


@pytest.fixture(scope="session")
def converted(source):
    folder = source.with_name("tiny-4bit")
    assert run(["convert", str(source), "-o", str(folder), "--method", "rtn"]) == 0
    return folder


@pytest.fixture
def model(converted, tmp_path):
    return shutil.copytree(converted, tmp_path / "model")
