import json

import pytest
from serving import calling_folder, serving
from tiny_runners import add_chat_template, random_folder, reciting_folder


@pytest.fixture(scope="session")
def client(tmp_path_factory):
    folder = add_chat_template(random_folder(tmp_path_factory.mktemp("served") / "m"))
    with serving(folder, origins=["http://localhost:3000"]) as client:
        yield client


@pytest.fixture(scope="session")
def caller(tmp_path_factory):
    with serving(calling_folder(tmp_path_factory.mktemp("caller") / "m")) as client:
        yield client


@pytest.fixture(scope="session")
def endless(tmp_path_factory):
    """Follows "a" with "bab…" for a million tokens."""
    folder = reciting_folder(tmp_path_factory.mktemp("endless") / "m", b"aba")
    config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 2**20}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
