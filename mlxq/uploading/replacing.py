"""What an upload would overwrite: another model, or words that were added on the Hub."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from huggingface_hub import HfApi, RepoFile

from mlxq.errors import MlxqError
from mlxq.files.mlx_folder import CARD, CONFIG, REPORT_FILE, is_weight_file
from mlxq.hub import card_stamp
from mlxq.hub.checksums import is_same_file
from mlxq.report.card import edited_card
from mlxq.report.card_edits import with_new_figures
from mlxq.report.command import Command
from mlxq.report.record import Report, read_report
from mlxq.uploading.destination import Destination
from mlxq.uploading.payload import Payload
from mlxq.uploading.redaction import redacted_card

_ANY_WEIGHTS = re.compile(r"[^/]*\.(safetensors|gguf|bin|pth|pt|npz)")
_UNKNOWN = "a model that no report shows to be this one"
_SAME_SIZE = 0.02  # another method or release moves a few layers' bits


def refuse_other_model(model: Payload, repo: Destination, held: Mapping[str, RepoFile]) -> None:
    """Refuse unless the repo holds no model, these weights, or the same source at this size."""
    if not _holds_a_model(held):
        return
    shared = [name for name in held if _ANY_WEIGHTS.fullmatch(name) and name in model.files]
    if shared and all(is_same_file(model.files[name], held[name]) for name in shared):
        return
    old, new = _report_in(repo, held), model.report
    if old is None or new is None:
        other = _UNKNOWN
    elif not _has_same_source(old, new):
        other = "a model of another source"
    elif old.width != new.width or abs(old.bytes_after / new.bytes_after - 1) > _SAME_SIZE:
        other = f"this model at another size ({_size(old)}; this one is {_size(new)})"
    else:
        return
    raise _refusal(repo, other)


def refuse_other_command(
    command: Command, hub_id: str | None, repo: Destination, held: Mapping[str, RepoFile]
) -> None:
    """Refuse a repo whose model `command`, which converts the repo `hub_id`, will not write."""
    if not _holds_a_model(held):
        return
    if (old := _report_in(repo, held)) is None:
        raise _refusal(repo, _UNKNOWN)
    if hub_id and old.source.hub_id:
        made_by = Command.parse(old.command) or command
        same_tuning = made_by.has("--adapter") == command.has("--adapter")
        if hub_id.lower() != old.source.hub_id.lower() or not same_tuning:
            raise _refusal(repo, "a model of another source")
    bits = [] if command.has("--mode", "--layer") else command.values("--bits")
    if bits and old.width not in (None, f"{bits[0]}-bit"):
        raise _refusal(repo, f"a model of another size ({_size(old)})")


def card_for(card: str, repo: Destination, held: Mapping[str, RepoFile], replace: bool) -> str:
    """Return the card to send, which keeps what the user wrote in the repo's."""
    new = card_stamp.for_repo(redacted_card(card, repo.repo), repo.repo)
    is_edited = not card_stamp.is_as_written(new)
    sent = card_stamp.marked_as_sent(new) if is_edited else new
    try:
        theirs = edited_card(_fetch(repo, CARD).parent) if CARD in held else None
    except MlxqError:
        if replace:
            return sent
        raise MlxqError(f"The card of {repo.repo} is not UTF-8 text. Add --replace.") from None
    if theirs is None or (replace and (is_edited or not card_stamp.has_stamp(theirs))):
        return sent
    merged = with_new_figures(redacted_card(theirs, repo.repo), new)
    if not is_edited:
        return merged
    lost = card_stamp.lines_of(merged) - card_stamp.lines_of(new)
    if lost and not card_stamp.is_as_sent(theirs):
        raise MlxqError(
            f"The card of {repo.repo} has lines that the folder's edited {CARD} lacks, such as "
            f"{min(lost)[:60]!r}. Copy them over, or add --replace."
        )
    return sent


def _holds_a_model(held: Mapping[str, RepoFile]) -> bool:
    return CONFIG in held or any(map(_ANY_WEIGHTS.fullmatch, held))


def _refusal(repo: Destination, other: str) -> MlxqError:
    return MlxqError(f"{repo.repo} holds {other}. Choose another name, or add --replace.")


def _fetch(repo: Destination, name: str) -> Path:
    return Path(HfApi().hf_hub_download(repo.repo, name, revision=repo.commit))


def _report_in(repo: Destination, held: Mapping[str, RepoFile]) -> Report | None:
    """Return the repo's report, if it is of the weights that are there."""
    if REPORT_FILE in held:
        with suppress(MlxqError):
            report = read_report(_fetch(repo, REPORT_FILE).parent)
            size = sum(file.size for name, file in held.items() if is_weight_file(name))
            return report if size == report.bytes_after else None
    return None


def _has_same_source(old: Report, new: Report) -> bool:
    """Tell by each layer's range in the source: a name may be reused, and none is uploaded."""
    ranges = {layer.name: (layer.min, layer.max) for layer in old.layers}
    shared = [layer for layer in new.layers if layer.name in ranges]
    return (
        old.parameters == new.parameters
        and bool(shared)
        and all(
            math.isclose(was, now, rel_tol=1e-5)
            for layer in shared
            for was, now in zip(ranges[layer.name], (layer.min, layer.max), strict=True)
        )
    )


def _size(report: Report) -> str:
    towers = ", with vision" if report.vision_parameters else ""
    return f"{report.bits_per_weight:.1f} bits per weight{towers}"
