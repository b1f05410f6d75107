"""Input columns: their choice, and their use by each kind of model."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import write_jsonl

import cutline
from cutline import CutlineError
from cutline.data.dataset import Dataset, Sample
from cutline.training.input_columns import find_quoted_columns, select_input_columns

COLORS = ("red", "green", "blue")
BRANDS = ("Acme", "Miu Miu", "Nova", "Orbit Co")
UNSEEN_BRAND = "d'Éclair & Søn 3000"


def create_row(index):
    """The color is only in the image. The noun follows from `line`, which no caption quotes."""
    brand, line = BRANDS[index % 4], ("K7", "Z2")[index // 4 % 2]
    caption = f"A {COLORS[index % 3]} {'boot' if line == 'K7' else 'sandal'} by {brand}."
    return {"caption": caption, "brand": brand, "line": line}


def detect_columns(rows):
    samples = [
        Sample(str(index), Path(), tuple(filter(None, [row.pop("caption")])), row)
        for index, row in enumerate(rows)
    ]
    dataset = Dataset(Path("shop.csv"), tuple(samples))
    quoted = find_quoted_columns(dataset.columns, [sample for sample in samples if sample.captions])
    return select_input_columns(dataset, quoted, None, None)


@pytest.mark.parametrize(
    ("blank_cells", "blank_count", "expected"),
    [
        (["caption"], 50, ["brand"]),
        (["caption", "brand"], 50, []),
        (["caption"], 1, []),
        ([], 0, []),
    ],
    ids=["known in advance", "known with the caption", "one omission", "all captioned"],
)
def test_detected_columns_are_quoted_and_known_in_advance(blank_cells, blank_count, expected):
    rows = [create_row(index) | {"article": "A", "shop": "Main"} for index in range(200)]
    for row in rows[:blank_count]:
        row |= dict.fromkeys(blank_cells, "")
    assert detect_columns(rows) == expected


@pytest.fixture(scope="module")
def catalog(tmp_path_factory):
    directory, rng, rows = tmp_path_factory.mktemp("catalog"), np.random.default_rng(0), []
    for index in range(120):
        pixels = rng.integers(70, size=(6, 6, 3), dtype=np.uint8)
        pixels[..., index % 3] += 180
        Image.fromarray(pixels).resize((48, 48)).save(directory / f"{index}.png")
        split = ("train", "train", "train", "validation", "test")[index % 5]
        rows.append({"file_name": f"{index}.png", "split": split} | create_row(index))
    write_jsonl(directory / "metadata.jsonl", rows)
    return directory


@pytest.fixture(scope="module")
def compact_model(catalog, recipe, tmp_path_factory):
    output = tmp_path_factory.mktemp("columns") / "model"
    settings = {"epochs": 20, "batch_captions": 12, "rate": 5e-3, "text.read": "never"}
    result = cutline.train(
        catalog,
        output,
        input_columns=["Brand", "line"],
        recipe=recipe,
        settings=settings,
        device="cpu",
    )
    assert result.input_columns == ["brand", "line"]
    assert result.verdict.usable, result.verdict.reasons
    return output


@pytest.mark.parametrize("precision", ["int8", "float"])
def test_compact_model_uses_the_image_and_the_row(compact_model, catalog, precision):
    model = cutline.load(compact_model, precision=precision, device="cpu")
    for image, brand, line, expected in [
        ("4.png", UNSEEN_BRAND, "K7", f"A green boot by {UNSEEN_BRAND}."),
        ("9.png", "Miu Miu", "Z2", "A red sandal by Miu Miu."),
        ("14.png", "", "K7", "A blue boot."),
    ]:
        caption = model.caption(catalog / image, columns={"brand": brand, "line": line})
        assert caption == expected
        assert not any(
            reason.startswith(("contra", "repeats")) for reason in caption.review_reasons
        )


def test_export_keeps_the_columns_and_the_checks(compact_model, catalog, tmp_path):
    export = cutline.export(compact_model, tmp_path / "export", precision="float").folder
    row = {"brand": UNSEEN_BRAND, "line": "Z2"}
    caption = cutline.load(export).caption(catalog / "4.png", columns=row)
    assert caption == f"A green sandal by {UNSEEN_BRAND}."
    assert caption.error_probability < 0.5
    stripes = np.zeros((48, 48, 3), np.uint8)
    stripes[::4] = 255
    assert "unfamiliar_image" in cutline.load(export).caption(stripes, columns=row).review_reasons
    with pytest.raises(CutlineError, match="input columns brand, line"):
        cutline.export(compact_model, tmp_path / "transformers", format="transformers")


def test_invalid_columns_are_named(compact_model, catalog, tmp_path):
    with pytest.raises(CutlineError, match=r"no input column 'maker'.* brand, line"):
        cutline.train(catalog, tmp_path / "model", input_columns=["maker"])
    with pytest.raises(CutlineError, match="takes the input columns brand, line"):
        cutline.train(catalog, tmp_path / "model", from_model=compact_model, image_only=True)


def test_retrieval_fills_its_captions_from_the_row(catalog, tiny_encoder, tmp_path):
    settings = {"encoder": tiny_encoder, "grid": 2, "merges": [0, 4]}
    cutline.train(
        catalog, tmp_path / "m", input_columns=["brand"], recipe="retrieval", settings=settings
    )
    caption = cutline.load(tmp_path / "m").caption(
        catalog / "4.png", columns={"brand": UNSEEN_BRAND}
    )
    assert caption.startswith("A green ")
    assert caption.endswith(f" by {UNSEEN_BRAND}.")


def test_adapter_reads_the_row_in_its_prompt(catalog, tiny_smolvlm, tiny_encoder, tmp_path):
    settings = {"adapter": tiny_smolvlm[0], "encoder": tiny_encoder, "grid": 2, "merges": [0, 4]}
    settings |= {"epochs": 8, "rate": 2e-2, "rank": 8, "batch_captions": 12, "refit": "never"}
    cutline.train(
        catalog, tmp_path / "m", input_columns=["line", "brand"], settings=settings, device="cpu"
    )
    model = cutline.load(tmp_path / "m", device="cpu")
    captions = [
        model.caption(catalog / "4.png", columns={"line": line, "brand": "Zeta"})
        for line in ("K7", "K7", "Z2")
    ]
    assert captions[0].endswith(" by Zeta.")
    assert captions[0].log_probability == captions[1].log_probability != captions[2].log_probability
