"""`mlxq upload`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mlxq.cli.console import ConsoleListener, printable
from mlxq.files.paths import user_path
from mlxq.formatting.sizes import format_size

if TYPE_CHECKING:
    from mlxq.uploading.upload import Upload

Public = Annotated[
    bool, typer.Option("--public", help="Publish even a model made from private or own files.")
]
Private = Annotated[
    bool, typer.Option("--private", help="Make the repo private; refuse a public one.")
]
Replace = Annotated[
    bool, typer.Option("--replace", help="Replace a model of another source or size in the repo.")
]


def command(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An MLX model folder.")],
    repo: Annotated[str, typer.Argument(metavar="REPO", help="A Hub id, like you/model-4bit.")],
    public: Public = False,
    private: Private = False,
    replace: Replace = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would be sent, and change nothing.")
    ] = False,
) -> None:
    """Publish a model and its card on the Hugging Face Hub."""
    from mlxq.uploading.destination import UploadOptions
    from mlxq.uploading.upload import upload_folder

    options = UploadOptions(public, private, replace)
    with ConsoleListener() as listener:
        upload = upload_folder(user_path(model), repo, options, dry_run, listener)
    print_upload(upload)


def print_upload(upload: "Upload") -> None:
    place = f"{upload.url} ({'private' if upload.private else 'public'})"
    if not upload.sent and not upload.removed:
        print(printable(f"{place} is up to date."))
        return
    title, send, remove = (
        ("Would upload", "send", "remove") if upload.dry_run else ("Uploaded", "sent", "removed")
    )
    lines = [f"{title} {format_size(sum(upload.sent.values()))} to {place}"]
    lines += [f"  {send:<9}{name}  ({format_size(size)})" for name, size in upload.sent.items()]
    lines += [f"  {remove:<9}{name}" for name in upload.removed]
    lines += [f"  {'kept':<9}{name}" for name in upload.unchanged]
    print(printable("\n".join(lines)))
