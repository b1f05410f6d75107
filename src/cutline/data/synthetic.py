"""A seeded synthetic dataset of trading cards, for the demo, calibration and the tests."""

import itertools
import math
import random
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from PIL import Image, ImageColor, ImageDraw, ImageFont

from cutline.data.writers import write_rows

TYPES = {
    "Ember": "#d8452e",
    "Tide": "#2f7fd0",
    "Grove": "#3f9b46",
    "Spark": "#e3b81c",
    "Dusk": "#7d4bb5",
}
STYLES = ("framed", "full-art")
# Vertex count, and the ratio of the inner to the outer radius.
BODIES = {"round": (40, 1.0), "square": (4, 1.0), "triangular": (3, 1.0), "star-shaped": (10, 0.5)}
SCENES = {"under the sun": "#bfe4f7", "under the moon": "#1a2145", "in the rain": "#8b949c"}

_CARD_SIZE = (240, 336)
_ATTRIBUTE_COLUMNS = ("name", "type", "style", "body", "scene", "hp")
_SYLLABLES = "ba bel cor dra fen gim ka lu mor nix pa quo ril sol tup vex wo zar".split()


@dataclass(frozen=True)
class Card:
    name: str
    type: str
    style: str
    body: str
    scene: str
    hp: int
    seed: int

    @classmethod
    def from_rng(cls, rng: random.Random) -> Self:
        name = "".join(rng.sample(_SYLLABLES, 3)).title()
        card_type, style, body, scene = (
            rng.choice(list(options)) for options in (TYPES, STYLES, BODIES, SCENES)
        )
        return cls(
            name, card_type, style, body, scene, rng.randrange(30, 200, 10), rng.getrandbits(32)
        )

    @property
    def caption(self) -> str:
        return f"A {self.style} {self.type} card with a {self.body} creature {self.scene}."

    @property
    def named_caption(self) -> str:
        """A caption with the printed name and HP, which a model can only generate with OCR."""
        return f"{self.name}, with {self.hp} HP, is a{self.caption[1:]}"

    def draw(self) -> Image.Image:
        rng, color = random.Random(self.seed), TYPES[self.type]
        framed = self.style == "framed"
        card = Image.new("RGB", _CARD_SIZE, color)
        card.paste(
            _draw_artwork(self, (204, 170) if framed else (228, 324), rng),
            (18, 46) if framed else (6, 6),
        )
        draw = ImageDraw.Draw(card)
        if framed:
            draw.rounded_rectangle((18, 228, 222, 318), 6, "#f4eedd")
        else:
            draw.rounded_rectangle((14, 274, 226, 322), 6, color)
        outline_style: dict[str, Any] = {"fill": "white", "stroke_width": 2, "stroke_fill": "black"}
        draw.text((18, 14), self.name, font=ImageFont.load_default(20), **outline_style)
        draw.text(
            (222, 18),
            f"{self.hp} HP",
            font=ImageFont.load_default(15),
            anchor="ra",
            **outline_style,
        )
        move = f"{self.type} {rng.choice(['Burst', 'Dance', 'Rush', 'Song'])}"
        draw.text((120, 273 if framed else 298), move, "black", ImageFont.load_default(20), "mm")
        return card


def draw_card_back() -> Image.Image:
    back = Image.new("RGB", _CARD_SIZE, "#22304a")
    draw = ImageDraw.Draw(back)
    for ring in range(5):
        draw.circle((120, 168), 104 - 20 * ring, "#c9a64b" if ring % 2 else "#31486f")
    draw.text((120, 168), "CUTLINE", "white", ImageFont.load_default(30), "mm")
    return back


def draw_sample_images(count: int) -> list[Image.Image]:
    """Draw images with shapes, colors and text, to calibrate or trace a model without data."""
    rng = random.Random(0)
    return [Card.from_rng(rng).draw() for _ in range(count)]


def write_deck(
    directory: Path,
    count: int,
    seed: int = 0,
    blank_count: int = 0,
    duplicate_count: int = 0,
    named_captions: bool = False,
    excluded_names: Collection[str] = (),
) -> list[Card]:
    """Write `count` card images and `metadata.csv`, and return the cards.

    As in a scraped dataset, `blank_count` more rows show only the card back, and `duplicate_count`
    more are downscaled copies of a card.
    """
    rng = random.Random(seed)
    candidates = (Card.from_rng(rng) for _ in itertools.count())
    allowed = (card for card in candidates if card.name not in excluded_names)
    cards = list(itertools.islice(allowed, count + blank_count))
    cards += cards[:duplicate_count]
    directory.mkdir(parents=True, exist_ok=True)
    rows = []
    for index, card in enumerate(cards):
        image = draw_card_back() if count <= index < count + blank_count else card.draw()
        if index >= count:
            scale = rng.uniform(0.7, 0.95)
            image = image.resize((round(_CARD_SIZE[0] * scale), round(_CARD_SIZE[1] * scale)))
        name = f"card-{index:03}.jpg"
        image.save(directory / name, quality=90)
        caption = card.named_caption if named_captions else card.caption
        attributes = {column: getattr(card, column) for column in _ATTRIBUTE_COLUMNS}
        rows.append({"file_name": name, "caption": caption, **attributes})
    write_rows(directory / "metadata.csv", ["file_name", "caption", *_ATTRIBUTE_COLUMNS], rows)
    return cards[:count]


def _draw_artwork(card: Card, size: tuple[int, int], rng: random.Random) -> Image.Image:
    artwork = Image.new("RGB", size, SCENES[card.scene])
    draw, (width, height) = ImageDraw.Draw(artwork), size
    top = 28 if card.style == "framed" else 70
    disk_center = rng.uniform(30, width - 30), top + rng.uniform(0, 10)
    if card.scene == "in the rain":
        for _ in range(width * height // 500):
            x, y = rng.uniform(0, width), rng.uniform(0, height)
            draw.line((x, y, x - 4, y + 13), "#e3edf5", 2)
    else:
        draw.circle(disk_center, 20, "#ffd93b" if card.scene == "under the sun" else "#f2f0dc")
        if card.scene == "under the moon":
            draw.circle((disk_center[0] + 10, disk_center[1] - 5), 17, SCENES[card.scene])
    hills = [(x * width / 4, height * rng.uniform(0.7, 0.9)) for x in range(5)]
    draw.polygon([*hills, (width, height), (0, height)], "#5d5445")

    vertex_count, inner_ratio = BODIES[card.body]
    radius = rng.uniform(48, 60) * (0.85 if card.body == "round" else 1)
    x, y = width / 2 + rng.uniform(-35, 35), height * 0.58 + rng.uniform(-10, 10)
    rotation = rng.uniform(-0.15, 0.15) + (math.pi / 4 if vertex_count == 4 else 0)
    outline = []
    for vertex in range(vertex_count):
        angle = rotation + math.tau * vertex / vertex_count
        distance = radius * (inner_ratio if vertex % 2 else 1)
        outline.append((x + distance * math.sin(angle), y - distance * math.cos(angle)))
    red, green, blue = (
        min(255, channel + rng.randrange(50)) for channel in ImageColor.getrgb(TYPES[card.type])
    )
    draw.polygon(outline, (red, green, blue), "black", 3)
    for eye_offset in (-11, 11):
        draw.circle((x + eye_offset, y - 4), 7, "white", "black")
        draw.circle((x + eye_offset, y - 3), 3, "black")
    draw.arc((x - 10, y + 2, x + 10, y + 16), 20, 160, "black", 2)
    return artwork
