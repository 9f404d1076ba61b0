"""Output that appears whole or not at all.

Work goes on in a hidden folder beside the output, under a lock, and one rename publishes it.
"""

import errno
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from mlxq.errors import DamagedModel, MlxqError
from mlxq.files.mlx_folder import holds_model
from mlxq.formatting.sizes import format_size
from mlxq.listener import Listener

_SKIP_CHECK = "MLXQ_SKIP_DISK_CHECK"
# macOS does not report as free what it would purge to make room.
OVERRULE = f"If purgeable space makes up the rest, set {_SKIP_CHECK}=1"

_JOURNAL = "journal"  # beside an unfinished folder: a line for each layer that is finished
_MEASURED = "measured"  # there too: what calibration has found so far
_SHARDS = "shards"  # and what --stream still needs of its source


def check_output(
    output: Path,
    *,
    force: bool,
    sources: Iterable[Path],
    replaceable: Callable[[Path], bool] = holds_model,
) -> None:
    """Refuse an output whose writing would lose something."""
    target = output.resolve()
    for source in sources:
        # A file in the Hub's cache is a link, so both its folder and its target count.
        for place in (source.resolve(), source.parent.resolve() / source.name):
            if target.exists() and any(target.samefile(p) for p in (place, *place.parents)):
                raise MlxqError(f"{output} holds the source. Choose another output with -o.")
    nearest = next(parent for parent in target.parents if parent.exists())
    if not nearest.is_dir():
        raise MlxqError(f"{output} cannot be made: {nearest} is a file.")
    if not target.exists():
        return
    if not target.is_dir():
        raise MlxqError(f"{output} is a file. Choose another output with -o.")
    if os.path.ismount(target):
        raise MlxqError(f"{output} is a mount point. Name a folder inside it with -o.")
    if any(map(target.samefile, (Path.cwd(), *Path.cwd().parents))):
        raise MlxqError(f"{output} holds the working directory. Name a folder inside it with -o.")
    if all(entry.name == ".DS_Store" for entry in target.iterdir()):
        return
    if not replaceable(target):
        raise MlxqError(f"{output} exists and is not a model folder. Choose another with -o.")
    if not force:
        raise MlxqError(f"{output} already holds a model. Add --force to replace it.")


def is_space_checked() -> bool:
    return os.environ.get(_SKIP_CHECK) != "1"


def check_free_space(folder: Path, needed: int, *others: Path) -> None:
    """What a run that resumes has already written, into `folder` and `others`, counts as free."""
    files = (file for each in (folder, *others) for file in each.rglob("*"))
    written = sum(512 * file.stat().st_blocks for file in files)
    free = shutil.disk_usage(folder).free + written
    if needed > free and is_space_checked():
        cause = f"it needs {format_size(needed)}, and its disk has {format_size(free)} free"
        raise OSError(errno.ENOSPC, f"{cause}. {OVERRULE}", str(folder))


def journal_of(folder: Path) -> Path:
    """Return where the run that fills the staged `folder` notes each layer that it finishes."""
    return folder.parent / _JOURNAL


def measurements_of(folder: Path) -> Path:
    """Return where that run keeps what it has measured of the source."""
    return folder.parent / _MEASURED


def shards_of(folder: Path) -> Path:
    """Return where that run keeps pieces of a source that it streams."""
    return folder.parent / _SHARDS


@contextmanager
def staged_folder(
    output: Path,
    *,
    force: bool,
    sources: Iterable[Path],
    replaceable: Callable[[Path], bool] = holds_model,
    job: str | None = None,
    listener: Listener | None = None,
) -> Iterator[Path]:
    """Yield a folder to fill, which becomes `output` when the block ends without an error.

    Work that is named by a `job` outlives a failure, once it has finished anything. The next run
    of that job gets the folder as it was left, and no other run touches it.
    """
    sources, listener = tuple(sources), listener or Listener()
    target = output.resolve()
    stage = target.with_name(f".{target.name}.partial")
    work, old = stage / (f"job-{job}" if job else "once"), stage / "old"
    new = work / "new"
    check_output(output, force=force, sources=sources, replaceable=replaceable)
    made = [parent for parent in target.parents if not parent.exists()]
    try:
        with _locked(stage, output):
            keep = job is not None
            try:
                _restore(old, target)
                for other in _clear_but_for_finished_work(stage) - {work}:
                    listener.warn(
                        f"{other} keeps the work of a run with other flags or files "
                        f"({_finished(other)}). Repeat that run to resume, or delete that folder."
                    )
                new.mkdir(parents=True, exist_ok=True)
                check_output(output, force=force, sources=sources, replaceable=replaceable)
                yield new
                check_output(output, force=force, sources=sources, replaceable=replaceable)
                _publish(new, target, old)
                keep = False
            except DamagedModel:
                keep = False
                raise
            except (OSError, MlxqError) as error:
                # On a full disk, measurements alone are not worth their room.
                code = getattr(error.__cause__ or error, "errno", None)
                keep &= code not in (errno.ENOSPC, errno.EFBIG) or _finished_layers(work) > 0
                raise
            finally:
                _restore(old, target)
                if not keep:
                    shutil.rmtree(work, ignore_errors=True)
                if work in (kept := _clear_but_for_finished_work(stage)):
                    listener.warn(
                        f"The work so far is kept in {work} ({_finished(work)}). Run the same "
                        "command to resume, or delete that folder to discard it."
                    )
                if not kept:
                    shutil.rmtree(stage, ignore_errors=True)
    except OSError as error:
        raise MlxqError(f"{output} cannot be written: {error.strerror}.") from error
    finally:
        for parent in made:
            with suppress(OSError):
                parent.rmdir()


def write_atomically(path: Path, data: bytes) -> None:
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(data)
            _sync(draft)
            draft.replace(path)
    except OSError as error:
        raise MlxqError(f"{path} cannot be written: {error.strerror}.") from error


def _finished_layers(work: Path) -> int:
    journal = work / _JOURNAL
    return journal.read_bytes().count(b"\n") if journal.is_file() else 0


def _finished(work: Path) -> str | None:
    """Return what a later run need not do again, in words."""
    if not (work / "new").is_dir():
        return None
    if count := _finished_layers(work):
        return f"{count} finished layer{'s' * (count > 1)}"
    return "its calibration" if any((work / _MEASURED).glob("*")) else None


def _clear_but_for_finished_work(stage: Path) -> set[Path]:
    """Remove what runs have left in `stage`, and return the jobs that can resume."""
    kept = {work for work in stage.glob("job-*") if _finished(work)}
    for left in set(stage.iterdir()) - kept:
        shutil.rmtree(left, ignore_errors=True)
    return kept


@contextmanager
def _locked(stage: Path, output: Path) -> Iterator[None]:
    if stage.is_symlink():
        raise MlxqError(f"{stage} is a link, where the work on {output} belongs. Remove it.")
    try:
        lock = filelock.FileLock(stage / "lock").acquire(blocking=False)
    except filelock.Timeout:
        raise MlxqError(
            f"Another run is writing {output}. Wait for it, or choose another output."
        ) from None
    with lock:
        yield


def _publish(new: Path, target: Path, old: Path) -> None:
    for path in (*new.rglob("*"), new):
        _sync(path)
    if target.exists():
        target.rename(old)
    new.rename(target)
    _sync(target.parent)


def _restore(old: Path, target: Path) -> None:
    """Undo a replacement that stopped between its two renames, or finish one that did not."""
    if old.exists() and not target.exists():
        old.rename(target)
    elif old.exists():
        # Renamed first, so that a half-deleted model is never taken for one to restore.
        replaced = Path(tempfile.mkdtemp(dir=old.parent))
        old.rename(replaced / old.name)
        shutil.rmtree(replaced)


def _sync(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
