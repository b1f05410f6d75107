"""Generate synthetic product labels, to test OCR captioning on something other than cards.

Each label has a short `caption` and a long `description`. Names, ingredients and numbers are
random for each label, so almost all those of the test split are unseen.
"""

import argparse
import random
import textwrap
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from cutline.data.writers import write_rows

CAPTION_TEMPLATE = "{brand} {product} in a {colour} pack: {weight} g for ${price}."
DESCRIPTION_TEMPLATE = (
    "This {colour} pack holds {weight} g of {product}, which {brand} makes in {town} and sells for "
    "${price}. Its ingredients, from the most to the least, are {ingredients}. For every hundred "
    "grams it has {energy} kcal, {fat} g of fat, {sugar} g of sugar, {fibre} g of fibre, "
    "{protein} g of protein and {salt} g of salt. The maker gives these directions: {directions} "
    "Anyone with an allergy should know that it may contain {allergen}. It comes from batch "
    "{batch}, and it is best eaten before {month} {year}. Once it has been opened, it keeps for "
    "{days} days."
)

_IMAGE_SIZE = (640, 480)
_COLORS = {"red": "#b3362b", "green": "#2c7a3f", "blue": "#2a5ca8", "brown": "#6e4a2a"}
_ONSETS = "b br c ch d f g gr h k l m n p pl r s st t v w z".split()
_RIMES = "a al an ar e el en er et i il in is o ol on or os u um un".split()
_PRODUCT_TYPES = "Biscuits Muesli Noodles Crackers Soup Toffee Chutney Porridge".split()
_MONTHS = "January March April June July September October December".split()
_NUTRIENTS = ("energy", "fat", "sugar", "fibre", "protein", "salt")
_DIRECTION_TEMPLATES = (
    "Stir {n} spoons into warm {word}.",
    "Leave to stand for {n} minutes.",
    "Serve with a little {word} on top.",
    "Bake on a tray for {n} minutes.",
    "Shake well and add some {word}.",
    "Cover and chill for {n} hours.",
)


def generate_fields(rng):
    """Return the fields of the templates, and a seller's name that is printed but not captioned."""

    def generate_word():
        syllables = range(rng.randint(2, 3))
        return "".join(rng.choice(_ONSETS) + rng.choice(_RIMES) for _ in syllables)

    def generate_phrase():
        return " ".join(generate_word() for _ in range(rng.choice([1, 1, 2])))

    steps = rng.sample(_DIRECTION_TEMPLATES, rng.randint(3, 4))
    return {
        "brand": generate_phrase().title(),
        "product": f"{generate_word().title()} {rng.choice(_PRODUCT_TYPES)}",
        "colour": rng.choice(list(_COLORS)),
        "weight": rng.randrange(50, 1000, 5),
        "price": f"{rng.uniform(1, 30):.2f}",
        "town": generate_word().title(),
        "ingredients": ", ".join(generate_phrase() for _ in range(rng.randint(7, 11))),
        **{name: f"{rng.uniform(0, 40):.1f}" for name in _NUTRIENTS},
        "energy": rng.randrange(40, 600),
        "directions": " ".join(
            step.format(n=rng.randint(2, 30), word=generate_word()) for step in steps
        ),
        "allergen": generate_word(),
        "batch": rng.randrange(10_000, 100_000),
        "month": rng.choice(_MONTHS),
        "year": rng.randint(2027, 2035),
        "days": rng.randint(2, 60),
    }, generate_word().title()


def draw_label(fields, seller, rng):
    """The positions of the header, the two columns and the paragraphs are random."""
    label = Image.new("RGB", _IMAGE_SIZE, _COLORS[fields["colour"]])
    draw = ImageDraw.Draw(label)

    def draw_text(x, y, text, size, color="#222222", anchor="la"):
        draw.text((x, y), text, color, ImageFont.load_default(size), anchor)

    header_y, panel_y = rng.choice([(14, 112), (378, 14)])
    x, anchor = rng.choice([(24, "la"), (250, "ma")])
    apply_case = rng.choice([str.upper, str])
    draw_text(x, header_y, apply_case(fields["brand"]), rng.randint(22, 26), "#ffe9a8", anchor)
    draw_text(x, header_y + 38, fields["product"], rng.randint(32, 38), "white", anchor)
    draw_text(616, header_y + 6, f"${fields['price']}", 28, "white", "ra")
    draw_text(616, header_y + 52, f"NET {fields['weight']}g", 18, "white", "ra")

    draw.rounded_rectangle((14, panel_y, 626, panel_y + 352), 10, "#f7f3e8")
    text_x, table_x = rng.choice([(28, 440), (232, 28)])
    paragraphs = [
        f"Ingredients: {fields['ingredients']}.",
        f"To prepare: {fields['directions']}",
        f"May contain {fields['allergen']}. Use within {fields['days']} days of opening.",
        f"Made in {fields['town']}.",
    ]
    y, size = panel_y + 12, rng.randint(15, 16)
    for paragraph in rng.sample(paragraphs, len(paragraphs)):
        for line in textwrap.wrap(paragraph, 46):
            draw_text(text_x, y, line, size)
            y += size + 5
        y += 14
    draw_text(
        text_x, panel_y + 330, f"Sold by {seller} Trading. Please recycle this pack.", 12, "#666666"
    )

    y = panel_y + rng.randint(12, 60)
    draw_text(table_x, y, "Per 100 g", 17)
    for row, name in enumerate(_NUTRIENTS, 1):
        unit = "kcal" if name == "energy" else "g"
        draw_text(table_x, y + 28 * row, name.title(), 15)
        draw_text(table_x + 165, y + 28 * row, f"{fields[name]} {unit}", 15, anchor="ra")
    draw_text(table_x, y + 220, f"Batch {fields['batch']}", 15)
    draw_text(table_x, y + 250, f"Use by {fields['month'].upper()} {fields['year']}", 13)
    return label.rotate(rng.uniform(-2, 2), Image.Resampling.BICUBIC, fillcolor="#dddddd")


def write_labels(directory, count=800, seed=0):
    rng, rows = random.Random(seed), []
    directory.mkdir(parents=True)
    for index in range(count):
        fields, seller = generate_fields(rng)
        name = f"label-{index:04}.jpg"
        draw_label(fields, seller, rng).save(directory / name, quality=88)
        split = {0: "test", 1: "validation"}.get(index % 8, "train")
        texts = {
            "caption": CAPTION_TEMPLATE.format(**fields),
            "description": DESCRIPTION_TEMPLATE.format(**fields),
        }
        rows.append({"file_name": name, **texts, "split": split, **fields})
    write_rows(directory / "metadata.csv", list(rows[0]), rows)


def build_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--count", type=int, default=800)
    return parser


if __name__ == "__main__":
    arguments = build_parser().parse_args()
    write_labels(arguments.directory, arguments.count)
