"""Columns reach the model, and its captions and flags reach every output."""

import csv
import json
import logging
from functools import partial

import openpyxl
import pandas as pd
import pytest
from stub_model import StubModel
from support import read_jsonl, write_random_image

import cutline
from cutline import Caption, CutlineError, Reading
from cutline.data.predictions import read_predictions
from cutline.data.writers import OUTPUT_SUFFIXES
from cutline.inference.generation import GenerationConfig
from cutline.inference.jobs import ray_backend
from cutline.inference.jobs.caption_rows import generate_rows
from cutline.inference.jobs.ray_backend import count_cpus_per_gpu
from cutline.inference.review_reasons import compute_review_key, format_reasons, parse_reasons
from cutline.utils.serialization import serialize

STOCK = """\
File Name,BRAND ,Colour,Title,Description
a.png,Lotto,blue,Lotto trainer,Light and cheap
b.png,Puma,red,,Good for the beach
b.png,Fila,blue,,Good for the beach
c.png,,,,
"""
REASONS = ["contradicts_column: colour", "likely_wrong"]


@pytest.fixture
def stock(tmp_path):
    for width, name in enumerate("abc", 40):
        write_random_image(tmp_path / "shop" / f"{name}.png", width, (width, 32))
    (path := tmp_path / "shop" / "stock.csv").write_text(STOCK)
    return path


@pytest.fixture
def stub():
    return StubModel(checked_columns=("colour",))


def list_captions(result):
    return [row.caption for row in result.captions]


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.parametrize("form", ["table", "directory", "frame"])
def test_each_row_gets_its_own_caption(stock, stub, form):
    source = {"table": stock, "directory": stock.parent, "frame": pd.read_csv(stock)}[form]
    reading = Reading(images=stock.parent) if form == "frame" else None
    result = cutline.caption(source, stub, reading=reading)
    assert list_captions(result) == ["Lotto shoe 40", "Puma shoe 41", "Fila shoe 41", "shoe 42"]
    assert [row.review_reasons for row in result.captions] == [[], REASONS, [], []]
    assert [row.needs_review for row in result.captions] == [False, True, False, False]


def test_missing_column_is_named_before_any_work(stock):
    model, image = StubModel(("brand", "size")), stock.with_name("a.png")
    for call in (
        lambda: cutline.caption(stock, model),
        lambda: cutline.caption(stock.parent, model),
        lambda: cutline.caption(image, model, columns={"brand": "Lotto"}),
        lambda: cutline.evaluate(model, stock),
        lambda: model.caption(image, columns={"brand": "Lotto"}),
    ):
        with pytest.raises(CutlineError, match="has no column 'size'"):
            call()
    with pytest.raises(CutlineError, match="columns sets 'sise'"):
        cutline.caption(stock, model, columns={"sise": 9})
    assert not model.rows


def test_given_values_fill_only_what_the_rows_lack(stock, stub):
    result = cutline.caption([stock, stock.with_name("a.png")], stub, columns={"Brand": "Own"})
    assert list_captions(result)[2:] == ["Fila shoe 41", "Own shoe 42", "Own shoe 40"]


def test_image_without_a_row_is_skipped_only_if_a_column_is_required(stock, stub):
    write_random_image(stock.with_name("d.png"))
    assert [sample.file_name for sample in cutline.caption(stock.parent, stub).skipped] == ["d.png"]
    result = cutline.caption(stock.parent, StubModel((), checked_columns=("colour", "size")))
    assert [row.file_name for row in result.captions if row.needs_review] == ["b.png"]
    assert result.captions[-1].file_name == "d.png"


def test_model_takes_columns_in_any_usual_form(stock, stub):
    images = [stock.with_name("a.png"), stock.with_name("b.png")]
    frame = pd.DataFrame({"Brand": ["Puma", None]}, dtype="string")
    for columns in (frame, frame.to_dict("records"), {"brand": ["Puma", None]}):
        assert stub.caption(images, columns=columns) == ["Puma shoe 40", "shoe 41"]
    assert stub.caption(images, columns={"brand": 7.0}) == ["7 shoe 40", "7 shoe 41"]
    assert stub.caption(images[0], columns=frame.iloc[0]) == "Puma shoe 40"
    with pytest.raises(CutlineError, match="columns has 1 rows for 2 images"):
        stub.caption(images, columns=[{"brand": "Puma"}])


def test_edited_cell_is_captioned_again_on_resume(stock, stub, tmp_path):
    def interrupt(row):
        if row.caption.startswith("Fila"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cutline.caption(stock, stub, output=tmp_path / "out.jsonl", on_caption=interrupt)
    stock.write_text(STOCK.replace("Puma", "Nike"))
    cutline.caption(
        stock, resumed := StubModel(checked_columns=("colour",)), output=tmp_path / "out.jsonl"
    )
    assert sorted(row["brand"] for row in resumed.rows) == ["", "Nike"]
    rows = read_jsonl(tmp_path / "out.jsonl")
    assert [row["caption"].split()[0] for row in rows] == ["Lotto", "Nike", "Fila", "shoe"]
    assert rows[1]["source_location"] != rows[2]["source_location"]


def test_default_options_keep_the_fingerprint_of_older_jobs(stub):
    config = stub.create_generation_config(num_captions=1, prefix="", banned_words=[])
    assert list(serialize(config)) == ["beams", "length_penalty", "temperature", "top_k", "seed"]


@pytest.mark.parametrize("suffix", OUTPUT_SUFFIXES)
def test_flags_and_best_captions_are_read_back_from_any_format(stock, stub, tmp_path, suffix):
    output = tmp_path / f"out{suffix}"
    result = cutline.caption(stock.parent, stub, output=output, num_captions=2, prefix="ohwx,")
    assert (result.count, [row.rank for row in result.captions]) == (8, [1, 2] * 4)
    assert list_captions(result)[:2] == ["ohwx, Lotto shoe 40", "ohwx, Lotto boot 40"]
    predictions = read_predictions(output)
    assert [prediction.caption for prediction in predictions] == list_captions(result)[::2]
    assert [parse_reasons(row.review_reasons) for row in predictions] == [[], REASONS, [], []]
    assert [row.error_probability for row in predictions] == [None, 0.75, None, None]


def test_closing_messages_count_flags_and_missing_alternatives(stock, stub, caplog):
    with caplog.at_level(logging.INFO, "cutline"):
        cutline.caption(stock, stub, num_captions=4)
    assert "Need review: 1 of 4 (contradicts_column 1, likely_wrong 1)." in caplog.text
    assert "fewer than 4 distinct captions: a.png" in caplog.text


def test_copy_fills_the_models_column_and_marks_its_rows(stock, stub, caplog):
    cutline.caption(stock, stub, output=(filled := stock.parent.parent / "filled.csv"))
    assert [list(row.values())[3:] for row in read_csv(filled)] == [
        ["Lotto trainer", "Light and cheap", "", "", "", "", "human"],
        [
            "Puma shoe 41",
            "Good for the beach",
            "0.5",
            "True",
            format_reasons(REASONS),
            "0.75",
            "machine",
        ],
        ["Fila shoe 41", "Good for the beach", "0.5", "False", "", "", "machine"],
        ["shoe 42", "", "0.5", "False", "", "", "machine"],
    ]
    assert read_predictions(filled, reference_column="title")[1].caption == "Puma shoe 41"
    reading = Reading(images=stock.parent, caption_column="title")
    with caplog.at_level(logging.INFO, "cutline"):
        dataset = cutline.read_dataset(filled, reading)
    assert [sample.captions for sample in dataset.items] == [("Lotto trainer",), (), ()]
    assert (dataset.caption_column, "3 captions left out" in caplog.text) == ("Title", True)
    filled.write_text(filled.read_text().replace(",,,machine", ",,,Confirmed", 1))
    assert cutline.read_dataset(filled, reading).items[1].captions == ("Fila shoe 41",)


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_refill_keeps_corrections_and_replaces_stale_flags(stock, stub, tmp_path, suffix):
    first, second = (tmp_path / f"{name}{suffix}" for name in ("first", "second"))
    cutline.caption(stock, stub, output=first, num_captions=2)
    read, write = (pd.read_csv, "to_csv") if suffix == ".csv" else (pd.read_excel, "to_excel")
    frame = read(first)
    assert frame["alternative_1"][1] == "Puma boot 41"
    frame.loc[1, ["Title", "Colour"]], frame.loc[2, "Title"] = (None, "green"), "Fila, corrected"
    getattr(frame, write)(first, index=False)
    cutline.caption(first, stub, output=second, reading=Reading(images=stock.parent))
    refilled = read(second)
    assert list(refilled.columns) == list(frame.columns)
    assert list(refilled["Title"]) == [
        "Lotto trainer",
        "Puma shoe 41",
        "Fila, corrected",
        "shoe 42",
    ]
    assert refilled.loc[1, ["review_reasons", "error_probability", "alternative_1"]].isna().all()
    if suffix == ".xlsx":
        assert openpyxl.load_workbook(second).active["G3"].value is False


def test_users_columns_with_the_same_names_are_kept(stock, stub, tmp_path):
    stock.write_text(
        "file,brand,description,confidence,Caption Source\na.png,X,Some text,high,AP\n"
    )
    cutline.caption(stock, stub, output=tmp_path / "filled.csv")
    [row] = read_csv(tmp_path / "filled.csv")
    expected = {"description": "Some text", "confidence": "high", "Caption Source": "AP"}
    expected |= {"title": "X shoe 40", "newconfidence": "0.5", "newcaption_source": "machine"}
    assert expected.items() <= row.items()


def test_evaluate_uses_the_models_columns_and_says_which_facts_were_inputs(stock, stub):
    stock.write_text(
        STOCK.replace("red,,", "red,Puma shoe,").replace("Fila,blue,,", "Fila,blue,Fila boot,")
    )
    scores = cutline.evaluate(stub, stock, facts=["Brand", "colour"], samples=0)
    assert [(row.caption, row.references) for row in scores.per_picture][1:] == [
        ("Puma shoe 41", ("Puma shoe",)),
        ("Fila shoe 41", ("Fila boot",)),
    ]
    assert scores.facts == {"Brand": 1, "colour": 0}
    assert (scores.input_columns, scores.input_facts) == (["brand"], ["Brand"])


@pytest.mark.parametrize(
    ("text", "brand", "style_repeats", "expected"),
    [
        ("a dog and a dog and a cat", "", False, ["repeats"]),
        ("a dog and a dog and a cat", "", True, []),
        ("on" + " a red" * 6, "", True, ["repeats"]),
        ("Miu Miu shoe", "MIU MIU", False, []),
        ("Miu Miu shoe shoe", "Miu Miu", False, ["repeats"]),
        (" ".join(f"word{n} of the image{n // 2}" for n in range(9)), "", False, []),
    ],
)
def test_repetition_is_flagged(stub, text, brand, style_repeats, expected):
    stub.directory.config.blocks_repetition = not style_repeats
    caption = stub.finalize_caption(Caption(text), GenerationConfig(), {"brand": brand})
    assert list(caption.review_reasons) == expected


def test_reasons_are_ordered_by_urgency(stub):
    caption = Caption("a a", truncated=True)
    caption.review_reasons = ["likely_wrong", "unfamiliar_image", "contradicts_column: a; b"]
    reasons = stub.finalize_caption(caption, GenerationConfig(), {}).review_reasons
    expected = [
        "contradicts_column: a; b",
        "repeats",
        "truncated",
        "unfamiliar_image",
        "likely_wrong",
    ]
    assert parse_reasons(format_reasons(reasons)) == expected
    keys = [compute_review_key(expected[start:], None, 0.5) for start in range(6)]
    keys[5:5] = [compute_review_key([], 0.4, 0.9), compute_review_key([], None, 0.1)]
    assert keys == sorted(set(keys))


def test_ray_worker_passes_each_images_values(stock, stub, monkeypatch):
    monkeypatch.setattr(ray_backend, "set_max_cpu_cores", lambda count: None)
    worker = ray_backend._Worker(lambda: partial(generate_rows, stub, GenerationConfig(), False), 1)
    entries = [(str(stock.with_name("a.png")), {"brand": brand}) for brand in ("Puma", "Fila")]
    responses = json.loads(worker({"json": [json.dumps(entries)]})["json"][0])
    assert [entry["row"]["caption"] for entry in responses] == ["Puma shoe 40", "Fila shoe 40"]


def test_ray_actor_fits_on_every_node_with_a_gpu():
    def create_nodes(*resources):
        return [{"Alive": True, "Resources": node} for node in resources]

    nodes = create_nodes({"CPU": 64}, {"CPU": 8, "GPU": 2}, {"CPU": 16, "GPU": 1})
    assert count_cpus_per_gpu([*nodes, {"Alive": False, "Resources": {"CPU": 1, "GPU": 1}}]) == 4
    assert count_cpus_per_gpu(create_nodes({"CPU": 2, "GPU": 4})) == 0
