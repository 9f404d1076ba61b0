"""A user's picture, upright and in RGB."""

import base64
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mlxq import limits
from mlxq.errors import MlxqError, cause_of
from mlxq.files.paths import user_path
from mlxq.patches import without_warnings

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow has others, of which one runs Ghostscript.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")


def open_picture(name: str, folder: Path = Path(), longest: int | None = None) -> "Image":
    """Return the picture in a file or a data URL, scaled down to `longest` pixels if given."""
    from PIL import ImageOps

    with _stored(name, folder) as stored:
        picture = _in_rgb(ImageOps.exif_transpose(stored))
    if longest:
        picture.thumbnail((longest, longest))
    return picture


def count_pixels(name: str) -> int:
    """Return a picture's pixels by its header alone."""
    with _stored(name, Path()) as stored:
        return stored.width * stored.height


@contextmanager
def _stored(name: str, folder: Path) -> Iterator["Image"]:
    """Open a picture without decoding it, and word any fault in doing either."""
    from PIL import Image, UnidentifiedImageError

    if re.match(r"(?i)https?://", name):
        raise MlxqError(f"{name} is a web address. Download the picture, and name the file.")
    is_inline = name.startswith("data:")
    label = "A picture in a data URL" if is_inline else folder / user_path(name)
    too_large = MlxqError(f"{label} is over the limit of {limits.PICTURE_PIXELS:,} pixels.")
    try:
        source = io.BytesIO(base64.b64decode(name.partition(",")[2])) if is_inline else label
        with (
            without_warnings,
            Image.open(source, formats=_FORMATS) as stored,
        ):
            if stored.width * stored.height > limits.PICTURE_PIXELS:
                raise too_large
            yield stored
    except MlxqError:
        raise
    except Image.DecompressionBombError as error:
        raise too_large from error
    except UnidentifiedImageError as error:
        raise MlxqError(f"{label} is not a picture in any of {', '.join(_FORMATS)}.") from error
    except Exception as error:  # each decoder has its own
        if isinstance(error, OSError) and error.strerror:
            raise MlxqError(f"{label} cannot be read: {error.strerror}.") from error
        raise MlxqError(f"{label} is damaged ({cause_of(error)}).") from error


def _in_rgb(picture: "Image") -> "Image":
    """Return it as a viewer shows it. Pillow alone clips 16 bits, and shows what is transparent."""
    from PIL import Image

    if picture.mode.startswith(("I", "F")):
        white = 1 if picture.mode == "F" else 2**16 - 1
        values = np.nan_to_num(np.asarray(picture, np.float32))
        low, high = min(0, values.min()), max(white, values.max())
        picture = Image.fromarray(np.rint(255 * (values - low) / (high - low)).astype(np.uint8))
    if picture.has_transparency_data:
        paper = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(paper, picture.convert("RGBA"))
    return picture.convert("RGB")
