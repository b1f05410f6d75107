"""Copies of a dataset with known defects planted in them, as ground truth for the audit."""

import itertools
import json
import random
from pathlib import Path

from PIL import Image, ImageEnhance

import cutline

RESIZE, RECOMPRESS, CROP, COMBINED = TRANSFORMS = range(4)


def write_transformed_copy(source, target, rng, transform):
    """Resize to 50 to 90%, recompress at quality 30 to 70, crop by up to 6% a side, or all."""
    image = cutline.load_picture(source)
    width, height = image.size
    if transform in (CROP, COMBINED):
        left, top, right, bottom = (rng.uniform(0, 0.06) for _ in range(4))
        image = image.crop((left * width, top * height, (1 - right) * width, (1 - bottom) * height))
    if transform in (RESIZE, COMBINED):
        scale = rng.uniform(0.5, 0.9)
        size = round(image.width * scale), round(image.height * scale)
        image = image.resize(size, rng.choice(list(Image.Resampling)[1:]))
    image.save(target, quality=rng.randint(30, 70) if transform in (RECOMPRESS, COMBINED) else 90)


def plant_duplicates(dataset, directory, count, seed):
    """Return a map from each planted file's name to its original's."""
    rng, rows, originals = random.Random(seed), _link_images(dataset, directory), {}
    for index, row in enumerate(rng.sample(rows, count)):
        name, transform = f"planted-{index}.jpg", index % len(TRANSFORMS)
        write_transformed_copy(directory / row["file_name"], directory / name, rng, transform)
        rows.append(row | {"file_name": name})
        originals[name] = row["file_name"]
    _write_metadata(directory, rows)
    return originals


def plant_blanks(dataset, directory, examples, count, seed):
    """Add copies of `examples`, each under a real image's caption. Return their names."""
    rng, rows = random.Random(seed), _link_images(dataset, directory)
    names = [f"planted-{index}.jpg" for index in range(count)]
    for index, (name, row) in enumerate(zip(names, rng.sample(rows, count), strict=True)):
        write_transformed_copy(rng.choice(examples), directory / name, rng, index % len(TRANSFORMS))
        if index % 3 == 0:
            enhancer = ImageEnhance.Brightness(cutline.load_picture(directory / name))
            enhancer.enhance(rng.uniform(0.85, 1.15)).save(directory / name)
        rows.append(row | {"file_name": name})
    _write_metadata(directory, rows)
    return set(names)


def plant_caption_swaps(dataset, directory, fraction, seed):
    """Swap `fraction` of the captions. Return the resulting (file name, caption) mismatches."""
    rng, rows = random.Random(seed), _link_images(dataset, directory)
    positions = [(row, index) for row in rows for index in range(len(row["caption"]))]
    selected = rng.sample(positions, round(len(positions) * fraction / 2) * 2)
    for (first_row, first), (second_row, second) in itertools.batched(selected, 2):
        first_row["caption"][first], second_row["caption"][second] = (
            second_row["caption"][second],
            first_row["caption"][first],
        )
    _write_metadata(directory, rows)
    return {(row["file_name"], row["caption"][index]) for row, index in selected}


def _link_images(dataset, directory):
    directory.mkdir(parents=True)
    rows = []
    for sample in dataset.items:
        if sample.path.exists():
            name = Path(sample.name).name
            (directory / name).symlink_to(sample.path.resolve())
            rows.append({**sample.columns, "file_name": name, "caption": list(sample.captions)})
    return rows


def _write_metadata(directory, rows):
    (directory / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
