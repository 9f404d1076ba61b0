import math
from pathlib import Path

import httpx2
import pytest
from huggingface_hub import close_session, constants

from mlxq.errors import MlxqError
from mlxq.hub.download import Located, locate

WEIGHTS = "model.safetensors"
FILES = {
    "config.json": b"{}",
    WEIGHTS: bytes(range(256)) * 40,
    "README.md": b"Hi",
    "a[1].json": b"1",
}


@pytest.fixture
def repo(hub):
    return hub.put("them/tiny", FILES)


@pytest.fixture
def fetch(listener):
    def call(name="them/tiny", revision=None, only=FILES):
        return locate(name, revision, listener, lambda names: [n for n in names if n in only])

    return call


def held(located):
    return {path.name: path.read_bytes() for path in located.path.iterdir()}


def go_offline(hub):
    hub.go_offline()
    close_session()


def test_only_the_chosen_files_are_fetched_and_only_once(hub, repo, fetch, capfd):
    for _ in range(2):
        located = fetch(only=["config.json", "a[1].json"])
    assert (located.hub_id, located.revision) == ("them/tiny", repo.head)
    assert held(located) == {"config.json": b"{}", "a[1].json": b"1"}
    assert hub.count("GET .*/resolve/") == 2
    assert capfd.readouterr() == ("", "")


def test_a_revision_gives_that_commit(hub, repo, fetch):
    first = repo.head
    hub.put("them/tiny", {"config.json": b'{"new": 1}'})
    assert held(fetch(revision=first)) == FILES
    assert held(fetch())["config.json"] == b'{"new": 1}'
    with pytest.raises(MlxqError, match="no branch, tag or commit named v9"):
        fetch(revision="v9")


def test_a_local_path_wins_and_takes_no_revision(hub, repo, fetch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "them/tiny").mkdir(parents=True)
    assert fetch() == Located((tmp_path / "them/tiny").relative_to(tmp_path))
    with pytest.raises(MlxqError, match="--revision is for a Hub id"):
        fetch(revision="main")
    assert hub.log == []


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("./gone", "does not exist"),
        ("runs/gone.PTH", "does not exist"),
        ("a/b/c", "does not exist"),
        ("~no-such-user/model", "no user's home"),
        ("", "empty"),
        ("x" * 300, "cannot be read"),
        ("https://huggingface.co/them/tiny/tree/main", "id: them/tiny$"),
    ],
)
def test_what_is_no_hub_id_is_not_asked_of_the_hub(hub, fetch, name, cause):
    with pytest.raises(MlxqError, match=cause):
        fetch(name)
    assert hub.log == []


@pytest.mark.parametrize("logged_in", [True, False])
def test_a_misspelt_id(cli, repo, monkeypatch, logged_in):
    if not logged_in:
        monkeypatch.delenv("HF_TOKEN")
    result = cli("generate", "them/tyni", "--prompt", "a")
    assert result.status == 1
    assert result.err.startswith("error: them/tyni is not a file, a folder or a model on the Hub.")
    assert "spelling" in result.err


def test_a_gated_repo(cli, hub, repo, tmp_path):
    repo.gated = True
    result = cli("convert", "them/tiny", "-o", tmp_path / "out")
    assert result.status == 1
    assert f"is gated. Accept its terms at {hub.url}/them/tiny" in result.err
    assert not (tmp_path / "out").exists()


def test_an_expired_token(repo, fetch, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    with pytest.raises(MlxqError, match="token is wrong or has expired"):
        fetch()


def test_a_repo_with_nothing_wanted(repo, fetch):
    with pytest.raises(MlxqError, match="none of the files of a model"):
        fetch(only=[])


@pytest.mark.parametrize("by_choice", [True, False])
def test_offline_uses_the_cache_or_says_why_not(hub, repo, fetch, monkeypatch, by_choice):
    online = fetch()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True) if by_choice else go_offline(hub)
    assert fetch() == fetch(revision=repo.head) == online
    why = "HF_HUB_OFFLINE" if by_choice else "cannot be reached"
    with pytest.raises(MlxqError, match=f"never downloaded.*{why}.*local copy"):
        fetch("them/other")


def test_a_hub_that_is_down_counts_as_offline(hub, repo, fetch, listener):
    online = fetch()
    hub.fail("", 503, times=math.inf)
    assert fetch() == online
    assert "Using the downloaded copy" in listener.notes[-1]


def test_offline_with_half_a_download(hub, repo, fetch, listener):
    fetch(only=["config.json"])
    go_offline(hub)
    with pytest.raises(MlxqError, match=f"not complete: {WEIGHTS} is missing"):
        fetch(only=["config.json", WEIGHTS])
    fetch(only=["config.json", "README.md"])
    assert "lacks README.md" in listener.warnings[0]


FAULTS = [{"status": 503}, {"damage": "cut"}, {"damage": "flip"}, {"damage": "drop"}]


@pytest.mark.parametrize("fault", FAULTS, ids=str)
def test_a_download_that_breaks_once_is_mended(hub, repo, fetch, fault):
    hub.fail(f"GET .*{WEIGHTS}", **fault)
    assert held(fetch()) == FILES
    assert hub.faults[0].times == 0


@pytest.mark.parametrize("fault", FAULTS, ids=str)
def test_a_download_that_stays_broken_leaves_nothing_wrong(hub, repo, fetch, fault, capfd):
    hub.fail(f"GET .*{WEIGHTS}", times=math.inf, **fault)
    with pytest.raises(MlxqError, match=r"them/tiny.* again"):
        fetch()
    assert capfd.readouterr() == ("", "")
    hub.faults.clear()
    assert held(fetch()) == FILES


def test_a_cached_file_that_was_cut_short_is_fetched_again(repo, fetch):
    (fetch().path / WEIGHTS).write_bytes(b"half")
    assert held(fetch()) == FILES


def test_a_rate_limit_says_that_it_is_waiting(hub, repo, fetch, listener):
    hub.fail("GET .*/tree/", status=429, headers={"Retry-After": "240"})
    assert held(fetch()) == FILES
    assert listener.notes == ["The Hub limits the rate of requests. Waiting 241 s."]


def test_every_call_has_a_timeout(repo, fetch, monkeypatch):
    send, limits = httpx2.HTTPTransport.handle_request, []

    def noting(self, request):
        limits.append(request.extensions["timeout"]["read"])
        return send(self, request)

    monkeypatch.setattr(httpx2.HTTPTransport, "handle_request", noting)
    fetch()
    assert len(limits) > 4
    assert None not in limits


def test_an_expired_token_stops_only_what_is_not_downloaded(hub, repo, fetch, listener):
    first = fetch(only=["config.json"])
    hub.fail(".", status=401, times=math.inf, message="Invalid credentials in Authorization header")
    assert fetch(only=["config.json"]).path == first.path
    assert "expired" in listener.notes[0]
    with pytest.raises(MlxqError, match="hf auth login"):
        fetch()


def test_one_gguf_of_a_repo_is_picked_by_its_type_or_name(hub, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = (Path(__file__).parents[1] / "converters/gguf/llama.gguf").read_bytes()
    hub.put("them/one", {"tiny.Q8_0.gguf": data, "mmproj-F16.gguf": b"", "config.json": b"{}"})
    hub.put("them/many", {"tiny-Q8_0.gguf": data, "big/tiny-BF16.gguf": data, "tiny-F16.gguf": b""})
    assert "them/many:TYPE: big/tiny-BF16.gguf" in cli("convert", "them/many").err
    assert "no GGUF model called Q2_K" in cli("convert", "them/many:Q2_K").err
    for name in ("them/one", "them/one:Q8_0"):
        assert "mmproj-F16.gguf" in cli("convert", name).err
    assert hub.count("GET .*/resolve/") == 0
    for name in ("them/one", "them/many:q8_0", "them/many/big/tiny-BF16.gguf"):
        assert cli("convert", name, "--method", "rtn", "--text-only").status == 0
    assert hub.count("GET .*(-F16|mmproj)") == 0
    assert "convert them/many/tiny-Q8_0.gguf" in Path("tiny-Q8_0-8bit/README.md").read_text()
