"""The shipped pictures, each with a question and a true answer. They are drawn when needed."""

import itertools
import random
import re
import textwrap
from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from mlxq.text.shipped import shipped_records
from mlxq.vision.processor import PictureChat

Drawing = tuple[Image.Image, str, str]  # a picture, a question and its answer

_SIZES = ((384, 384), (448, 320), (320, 448), (448, 256))
_COLOURS = ("red", "blue", "green", "orange", "purple", "brown", "black", "pink", "teal", "gold")
_PAPERS = ("white", "beige", "lavender", "ivory", "silver")
_CORNERS = {"triangle": 3, "square": 4, "pentagon": 5, "hexagon": 6, "circle": 60}
_PLACES = (
    *("top left", "top", "top right", "left", "centre"),
    *("right", "bottom left", "bottom", "bottom right"),
)
_ASKS = (
    "Describe this picture.",
    "What do you see here?",
    "Can you tell me what is in the image?",
    "Write a detailed caption for it.",
)


def drawn_chats(text_file: str) -> Iterator[PictureChat]:
    """Yield the kinds in turn, without end. Their words, and so the pictures, are `text_file`'s."""
    kinds = shipped_records(text_file)
    prose = " ".join(text for text in kinds["reference"] if isinstance(text, str))
    sentences = re.findall(r"(?<=\. )[A-Z][A-Za-z0-9 ,'-]{40,160}\.", prose)
    artist = _Artist(random.Random(text_file), sentences)
    draws: tuple[Callable[[], Drawing], ...] = (
        *(artist.landscape, artist.page, artist.shapes, artist.bar_chart),
        *(artist.texture, artist.table, artist.line_chart),
    )
    for draw in itertools.cycle(draws):
        picture, question, answer = draw()
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        yield PictureChat(turns, [(0, picture)])


class _Artist:
    def __init__(self, chance: random.Random, sentences: list[str]) -> None:
        self._chance, self._sentences = chance, sentences
        self._words = sorted(set(re.findall(r"\b[a-z]{5,8}\b", " ".join(sentences))))

    def shapes(self) -> Drawing:
        chance, paper = self._chance, self._chance.choice(_PAPERS)
        picture, pen = self._blank(paper)
        width, height = picture.size
        found = []
        for cell in sorted(chance.sample(range(9), chance.randint(2, 5))):
            shape, colour = chance.choice(list(_CORNERS)), chance.choice(_COLOURS)
            centre = (cell % 3 + 0.5) * width / 3, (cell // 3 + 0.5) * height / 3
            size, share = chance.choice((("small", 0.07), ("large", 0.16)))
            pen.regular_polygon((centre, share * min(width, height)), _CORNERS[shape], fill=colour)
            found.append(f"a {size} {colour} {shape} at the {_PLACES[cell]}")
        answer = f"There are {len(found)} shapes on a {paper} background: {_joined(found)}."
        return picture, chance.choice((*_ASKS, "Which shapes are there, and where?")), answer

    def page(self) -> Drawing:
        chance = self._chance
        ink, paper = chance.choice((("black", "white"), ("white", "black"), ("navy", "beige")))
        picture, pen = self._blank(paper)
        text, size = " ".join(chance.sample(self._sentences, 2)), chance.randint(15, 19)
        lines = textwrap.fill(text, int(1.8 * picture.width / size) - 2)
        pen.multiline_text((14, 14), lines, ink, ImageFont.load_default(size))
        picture = picture.rotate(chance.uniform(-2, 2), Image.Resampling.BICUBIC, fillcolor=paper)
        return picture, chance.choice(("What does it say?", "Transcribe the text.")), text

    def table(self) -> Drawing:
        picture, pen = self._blank(self._chance.choice(_PAPERS))
        rows = [("Item", "Price")] + [
            (word.title(), f"{self._chance.uniform(1, 90):.2f}") for word in self._some_words(4)
        ]
        step, font = (picture.height - 20) // len(rows), ImageFont.load_default(22)
        for (number, row), column in itertools.product(enumerate(rows), (0, 1)):
            left, top = 10 + column * (picture.width // 2 - 10), 10 + number * step
            pen.rectangle((left, top, left + picture.width // 2 - 10, top + step), outline="gray")
            pen.text((left + 10, top + step // 4), row[column], "black", font)
        lines = [f"| {item} | {price} |" for item, price in rows]
        return (
            picture,
            "Write this table in Markdown.",
            "\n".join([lines[0], "|---|---|", *lines[1:]]),
        )

    def bar_chart(self) -> Drawing:
        picture, pen, values, points = self._axes(self._some_words(self._chance.randint(3, 5)))
        colour = self._chance.choice(_COLOURS)
        for x, y in points:
            pen.rectangle((x - 18, y, x + 18, picture.height - 40), colour)
        answer = (
            f"This is a bar chart with {len(values)} {colour} bars. It shows "
            f"{_joined([f'{value} for {label}' for label, value in values.items()])}. "
            f"The tallest bar is the one labelled {max(values, key=values.__getitem__)}."
        )
        return picture, self._chance.choice((*_ASKS, "Summarise the chart.")), answer

    def line_chart(self) -> Drawing:
        first = self._chance.randint(1950, 2020)
        picture, pen, values, points = self._axes([str(first + n) for n in range(5)])
        pen.line(points, self._chance.choice(_COLOURS), 4)
        (start, *_, end), low = values.values(), min(values, key=values.__getitem__)
        answer = (
            f"The line starts at {start} in {first} and ends at {end} in {first + 4}, so overall "
            f"it {'rises' if end > start else 'falls'}. Its lowest is {values[low]}, in {low}."
        )
        return picture, "What trend does this graph show?", answer

    def texture(self) -> Drawing:
        chance = self._chance
        size, period = chance.choice(_SIZES), chance.randint(12, 48)
        y, x = np.indices(size[::-1]) / period
        patterns = {
            "diagonal stripes": np.sin(np.pi * (x + y)) > 0,
            "a checkerboard": (x // 1 + y // 1) % 2 > 0,
            "concentric rings": np.sin(np.pi * np.hypot(x - x.mean(), y - y.mean())) > 0,
            "polka dots": np.hypot(x % 1 - 0.5, y % 1 - 0.5) < 0.3,
            "wavy lines": np.sin(2 * np.pi * y + 2 * np.sin(2 * x)) > 0.3,
        }
        name, (ink, paper) = chance.choice(list(patterns)), chance.sample(_COLOURS, 2)
        layers = (Image.new("RGB", size, colour) for colour in (ink, paper))
        picture = Image.composite(*layers, Image.fromarray(patterns[name]))  # type: ignore[call-arg]
        answer = (
            f"It is a close view of a surface with a pattern of {name}, in {ink} and {paper}. "
            "The light is uneven, so it could be a piece of fabric or wallpaper."
        )
        return self._photographed(picture), chance.choice(_ASKS), answer

    def landscape(self) -> Drawing:
        chance = self._chance
        time, sky, light = chance.choice(
            (("noon", "skyblue", "sun"), ("sunset", "coral", "sun"), ("night", "navy", "moon"))
        )
        ground, soil = chance.choice((("meadow", "olivedrab"), ("desert", "tan"), ("snow", "snow")))
        picture, pen = self._blank(sky)
        width, height = picture.size
        side = chance.choice(("left", "right"))
        pen.circle((width * (0.2 if side == "left" else 0.8), height * 0.15), 22, "lightyellow")
        for level, roughness, colour in ((0.4, 0.12, "slategray"), (0.65, 0.015, soil)):
            ridge = [(width * n / 9, height * chance.gauss(level, roughness)) for n in range(10)]
            pen.polygon([(0, height), *ridge, (width, height)], colour)
        trees = chance.randint(2, 5)
        for n in range(trees):
            x, y = (
                width * (n + chance.uniform(0.3, 0.7)) / trees,
                height * chance.uniform(0.75, 0.95),
            )
            pen.line((x, y, x, y - 30), "saddlebrown", 7)
            pen.polygon((x - 22, y - 22, x + 22, y - 22, x, y - 90), "darkgreen")
        answer = (
            f"The image shows a landscape at {time}, with grey mountains in the distance and "
            f"the {light} on the {side}. In front, {trees} fir trees stand in the {ground}."
        )
        return self._photographed(picture), chance.choice(_ASKS), answer

    def _blank(self, colour: str) -> tuple[Image.Image, ImageDraw.ImageDraw]:
        picture = Image.new("RGB", self._chance.choice(_SIZES), colour)
        return picture, ImageDraw.Draw(picture)

    def _some_words(self, count: int) -> list[str]:
        return self._chance.sample(self._words, count)

    def _axes(
        self, labels: list[str]
    ) -> tuple[Image.Image, ImageDraw.ImageDraw, dict[str, int], list[tuple[float, float]]]:
        """Draw axes with a value for each label, and return those with the point of each."""
        picture, pen = self._blank("white")
        width, floor, font = picture.width, picture.height - 40, ImageFont.load_default(14)
        values = dict(zip(labels, self._chance.sample(range(10, 99), len(labels)), strict=True))
        pen.line((20, 10, 20, floor, width - 10, floor), "black", 2)
        points = []
        for number, (label, value) in enumerate(values.items()):
            x, y = 20 + (width - 30) * (number + 0.5) / len(labels), floor * (1 - value / 115)
            pen.text((x, floor + 10), label, "black", font, anchor="mt")
            pen.text((x, y - 8), str(value), "black", font, anchor="mb")
            points.append((x, y))
        return picture, pen, values, points

    def _photographed(self, picture: Image.Image) -> Image.Image:
        """Add blur, and light that varies at every scale, as it does in a photograph."""
        noise = np.random.default_rng(self._chance.getrandbits(32))
        values = np.asarray(picture.filter(ImageFilter.GaussianBlur(1)), np.float32)
        for cells in (3, 8, 24, 72, 216):
            coarse = Image.fromarray(
                noise.normal(1, 0.15 / cells**0.25, (cells, cells)).astype("f")
            )
            values *= np.asarray(coarse.resize(picture.size, Image.Resampling.BICUBIC))[..., None]
        return Image.fromarray(values.clip(0, 255).astype(np.uint8))


def _joined(items: list[str]) -> str:
    return f"{', '.join(items[:-1])} and {items[-1]}"
