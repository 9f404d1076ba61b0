"""One file of a Hub repo, read by byte ranges. No byte that has arrived is asked for again."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path

from huggingface_hub import RepoFile, constants, hf_hub_url
from huggingface_hub.utils._headers import build_hf_headers
from huggingface_hub.utils._http import hf_raise_for_status, http_stream_backoff

from mlxq import limits
from mlxq.errors import DamagedPart, NoHeaders
from mlxq.hub import client
from mlxq.hub.checksums import checksum_of, damaged_twice
from mlxq.listener import Listener

Advice = Callable[[Exception], str]
Take = Callable[[int, bytes], None]  # is given a file's bytes in order, each with their offset

_BLOCK = 2**14  # small tensors lie side by side, and so share a request
_CHUNK = 2**22


class RemoteFile:
    """What `read` fetches is held in the sparse file `held`, until `download` has used it."""

    def __init__(
        self, repo: str, commit: str, file: RepoFile, held: Path, advice: Advice, listener: Listener
    ) -> None:
        self.name, self.size = f"{file.path} of {repo}", int(file.size)
        self._url, self._repo, self._file = hf_hub_url(repo, file.path, revision=commit), repo, file
        self._listener, self._advice = listener, advice
        self._held, self._blocks = held, set[int]()
        held.touch()

    def fetch_header(self) -> None:
        """Fetch it ahead of its reader, which would wait for hundreds of shards one by one."""
        length = int.from_bytes(self.read(0, 8), "little")
        if self._file.path.lower().endswith(".safetensors") and length <= limits.HEADER_BYTES:
            self.read(8, length)

    def read(self, offset: int, count: int) -> bytes:
        for start, stop, is_held in self._runs(offset, min(offset + count, self.size)):
            if not is_held:
                self._hold(start, stop)
        with self._held.open("rb") as held:
            held.seek(offset)
            return held.read(count)

    def held_digest(self) -> str:
        digest = hashlib.sha256()
        for start, stop in self._held_runs():
            self._replay(start, stop, lambda _, data: digest.update(data))
        return digest.hexdigest()

    def download(self, take: Take) -> None:
        """Give `take` the whole file, and once more if it does not match the Hub's checksum."""
        if not self._matches(take):
            self._listener.note(f"{self.name} is damaged. Downloading it again.")
            used = self.held_digest()
            for start, stop in self._held_runs():
                self._hold(start, stop)
            if self.held_digest() != used:
                raise DamagedPart(self.name)
            if not self._matches(take):
                raise damaged_twice(self.name)
        self._blocks.clear()
        self._held.write_bytes(b"")

    def _matches(self, take: Take) -> bool:
        digest, expected = checksum_of(self._file)

        def summed(offset: int, data: bytes) -> None:
            digest.update(data)
            take(offset, data)

        for start, stop, is_held in self._runs(0, self.size):
            (self._replay if is_held else self._fetch)(start, stop, summed)
        return bool(digest.hexdigest() == expected)

    def _runs(self, start: int, stop: int) -> list[tuple[int, int, bool]]:
        """Return the whole blocks that cover a range, in runs that are held or are not."""
        blocks = range(start // _BLOCK, -(-stop // _BLOCK))
        runs = ((list(some), held) for held, some in groupby(blocks, self._blocks.__contains__))
        return [(r[0] * _BLOCK, min((r[-1] + 1) * _BLOCK, self.size), held) for r, held in runs]

    def _held_runs(self) -> list[tuple[int, int]]:
        return [(start, stop) for start, stop, is_held in self._runs(0, self.size) if is_held]

    def _hold(self, start: int, stop: int) -> None:
        with self._held.open("r+b") as held:
            held.seek(start)
            self._fetch(start, stop, lambda _, data: held.writelines([data]))
        self._blocks.update(range(start // _BLOCK, -(-stop // _BLOCK)))

    def _replay(self, start: int, stop: int, take: Take) -> None:
        for offset in range(start, stop, _CHUNK):
            take(offset, self.read(offset, min(_CHUNK, stop - offset)))

    def _fetch(self, start: int, stop: int, take: Take) -> None:
        """A connection that is cut is taken up where it ended, for as long as any bytes come."""
        reached = start

        def attempt() -> None:
            nonlocal reached
            began = reached
            try:
                with self._asking(reached, stop) as pieces:
                    for data in pieces:
                        if reached + len(data) > stop:
                            raise ConnectionError
                        take(reached, data)
                        reached += len(data)
                if reached < stop:
                    raise ConnectionError
            except Exception as error:
                if reached == began or not client.is_passing(error):
                    raise

        with client.explained(self._advice, self._listener):
            while reached < stop:
                client.retrying(attempt, self._listener)

    @contextmanager
    def _asking(self, start: int, stop: int) -> Iterator[Iterator[bytes]]:
        wanted = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        headers, timeout = build_hf_headers() | wanted, constants.HF_HUB_DOWNLOAD_TIMEOUT
        with http_stream_backoff("GET", self._url, headers=headers, timeout=timeout) as response:
            hf_raise_for_status(response)
            if response.status_code != 206 and stop - start < self.size:
                raise NoHeaders(
                    f"{constants.ENDPOINT} does not send parts of files, so {self._repo} must be "
                    f"downloaded whole first, as by `hf download {self._repo}`."
                )
            yield response.iter_bytes()
