"""Synthetic datasets of colored shapes, on which nothing in Cutline was tuned."""

import csv
import random

import numpy as np
from PIL import Image, ImageDraw

BACKGROUND_COLORS = ["red", "orange", "gold", "green"]
SHAPE_COLORS = ["teal", "blue", "purple", "pink", "brown", "white"]
VERTEX_COUNTS = {"triangle": 3, "square": 4, "hexagon": 6, "disc": 40}
POSITIONS = ["left", "middle", "right"]


def write_scenes(directory, image_count, size, shape_count):
    """Each shape adds seven words to the caption. Noise makes a JPEG as large as a photo's."""
    if (directory / "metadata.csv").exists():
        return directory
    directory.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(0).integers(40, size=(*size[::-1], 3), dtype=np.uint8)
    rows = []
    for index in range(image_count):
        rng, phrases = random.Random(index), []
        background = rng.choice(BACKGROUND_COLORS)
        draw = ImageDraw.Draw(image := Image.new("RGB", size, background))
        for _ in range(shape_count):
            shape, color = rng.choice(list(VERTEX_COUNTS)), rng.choice(SHAPE_COLORS)
            x, y, radius = rng.random(), rng.random(), rng.uniform(0.08, 0.25)
            circle = x * size[0], y * size[1], radius * size[1]
            draw.regular_polygon(circle, VERTEX_COUNTS[shape], rng.randrange(90), color)
            phrases.append(f"a {color} {shape} at the {POSITIONS[int(3 * x)]}")
        name, caption = f"{index:06}.jpg", f"On {background}, {' and '.join(phrases)}."
        pixels = np.maximum(np.asarray(image), 40) - noise
        Image.fromarray(pixels).save(directory / name, quality=90)
        rows.append([name, caption, background, rng.randrange(100)])
    with (directory / "metadata.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["file_name", "caption", "label", "distinct_regions"], *rows])
    return directory
