"""Synthetic product shots on white that differ only in their printed text."""

import colorsys
import random

from PIL import Image, ImageDraw, ImageFont


def draw_bottle(seed, volume, size=600, font_size=None, ink="black"):
    """`seed` sets the shape, color and brand. `volume` is the small print, such as "750 ml"."""
    rng = random.Random(seed)
    image = Image.new("RGB", (size, size), "white")
    draw = ImageDraw.Draw(image)
    color = tuple(round(255 * value) for value in colorsys.hsv_to_rgb(rng.random(), 0.7, 0.7))
    radius, top = rng.uniform(0.14, 0.24), rng.uniform(0.15, 0.35)

    def scale_coordinates(*coordinates):
        return [value * size for value in coordinates]

    draw.rectangle(scale_coordinates(0.45, top - 0.1, 0.55, top + 0.05), "#333333")
    draw.rounded_rectangle(
        scale_coordinates(0.5 - radius, top, 0.5 + radius, 0.92), size / 20, color
    )
    draw.rectangle(scale_coordinates(0.52 - radius, 0.5, 0.48 + radius, 0.78), "#f4f0e6")
    brand = "".join(rng.choices("ABDEKLMNORSTUV", k=5))
    for text, y, height in ((brand, 0.58, size / 18), (volume, 0.7, font_size or size / 32)):
        draw.text(scale_coordinates(0.5, y), text, ink, ImageFont.load_default(height), "mm")
    return image
