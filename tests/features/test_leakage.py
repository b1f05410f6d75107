import shutil

import pytest
from PIL import Image
from product_shots import draw_bottle
from support import write_jsonl

import cutline

EXPECTED_LEAKS = {
    "identical.png",
    "reencoded.jpg",
    "resized.webp",
    "of-validation.jpg",
    "of-uncaptioned.jpg",
    "validation-copy.jpg",
}


@pytest.fixture(scope="module")
def leaky_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("leaky")
    splits = ["test"] * 2 + ["validation"] * 2 + ["train"] * 4
    images = [draw_bottle(seed, "750 ml", 200, 10) for seed in range(8)]
    files = {f"{index}.png": pair for index, pair in enumerate(zip(images, splits, strict=True))}
    files |= {
        "identical.png": (images[0], "train"),
        "reencoded.jpg": (images[0], "train"),
        "resized.webp": (images[0].resize((150, 150), Image.Resampling.LANCZOS), "train"),
        "validation-copy.jpg": (images[0], "validation"),
        "of-uncaptioned.jpg": (images[1], "train"),
        "of-validation.jpg": (images[2], "train"),
        "look-alike.png": (draw_bottle(0, "200 ml", 200, 10), "train"),
        "training-copy.jpg": (images[7], "train"),
    }
    rows = [{"file_name": "broken.jpg", "caption": "a broken file", "split": "test"}]
    (directory / "broken.jpg").write_bytes(b"not an image")
    for name, (image, split) in files.items():
        image.save(directory / name)
        caption = "" if name == "1.png" else f"bottle number {len(rows)}"
        rows.append({"file_name": name, "caption": caption, "split": split})
    write_jsonl(directory / "metadata.jsonl", rows)
    return directory


def test_train_excludes_copies_of_held_out_images(leaky_directory, recipe, tmp_path):
    settings = {"training.epochs": 1}
    result = cutline.train(leaky_directory, tmp_path / "model", recipe=recipe, settings=settings)
    leaks = {sample.file_name for sample in result.skipped if sample.kind == "leak"}
    assert leaks == EXPECTED_LEAKS
    assert (result.pictures["train"], result.pictures["validation"]) == (6, 2)


def test_a_train_split_of_only_copies_is_rejected(leaky_directory, recipe, tmp_path):
    rows = []
    for split in ("train", "test"):
        for index in range(3):
            shutil.copy(leaky_directory / f"{index}.png", tmp_path / f"{split}{index}.png")
            rows.append({"file_name": f"{split}{index}.png", "caption": "bottle", "split": split})
    write_jsonl(tmp_path / "metadata.jsonl", rows)
    with pytest.raises(cutline.CutlineError, match="Every training image"):
        cutline.train(tmp_path, tmp_path / "model", recipe=recipe)
