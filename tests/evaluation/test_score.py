import json
import types

import pandas as pd
import pytest
from support import read_jsonl, write_jsonl

import cutline
from cutline import CutlineError

ROWS = [
    {
        "file_name": "images/007.jpg",
        "caption": ["A red fox.", "A fox runs."],
        "pet": "fox",
        "split": "test",
    },
    {
        "file_name": "images/8.jpg",
        "caption": ["The grey cat sleeps."],
        "pet": "cat",
        "split": "test",
    },
    {"file_name": "images/9.jpg", "caption": ["A bowl of soup."], "pet": "", "split": "test"},
    {"file_name": "images/10.jpg", "caption": ["A big dog."], "pet": "dog", "split": "train"},
]
PREDICTIONS = {
    "images/007.jpg": "a red\nfox",
    "images/8.jpg": "A big dog",
    "images/9.jpg": "soup with a",
}


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "metadata.jsonl", ROWS)


def test_facts_slices_and_health(data):
    result = cutline.score(PREDICTIONS, data, facts=["pet"], by=["pet"])
    assert (result.pictures, result.facts, result.fact_pictures) == (3, {"pet": 0.5}, {"pet": 2})
    assert result.slices["pet"]["fox"].scores["meteor"] == 1
    assert result.slices["pet"]["cat"].scores["fact:pet"] == 0
    assert (result.health.copied, result.health.dangling, result.health.distinct) == (
        1 / 3,
        1 / 3,
        1,
    )
    assert result.warnings == []


def test_scores_do_not_depend_on_prediction_format_or_id_style(data, tmp_path):
    captions = list(PREDICTIONS.values())
    coco = [
        {"image_id": image_id, "id": 10 - image_id, "caption": caption}
        for image_id, caption in zip((7, 8, 9), captions, strict=True)
    ]
    (tmp_path / "p.json").write_text(json.dumps(coco))
    write_jsonl(
        tmp_path / "p.jsonl",
        [{"file_name": f"/x/{name}", "caption": caption} for name, caption in PREDICTIONS.items()],
    )
    (tmp_path / "p.csv").write_text(
        'Image;Prediction\n007.JPG;"a red\nfox"\n8;A big dog\n9.jpg;soup with a'
    )
    for name in ("p.json", "p.jsonl", "p.csv"):
        assert cutline.score(tmp_path / name, data) == cutline.score(PREDICTIONS, data)


def test_missing_extra_and_duplicate_ids_are_reported(data):
    partial = {"007.jpg": "a fox", "8.jpg": "a cat", "other/9.jpg": "soup"}
    with pytest.raises(
        CutlineError, match=r"no prediction \(1\): images/9.jpg.*other/9.jpg.*partial=True"
    ):
        cutline.score(partial, data)
    result = cutline.score(partial, data, partial=True)
    assert (result.pictures, result.missing, result.extra) == (2, ["images/9.jpg"], ["other/9.jpg"])
    with pytest.raises(CutlineError, match=r"Repeated: images/8\.jpg"):
        cutline.score(PREDICTIONS | {"8.jpg": "again"}, data)
    with pytest.raises(CutlineError, match="against has no prediction for images/9"):
        cutline.score(PREDICTIONS, data, against=partial)
    assert (
        "x.jpg"
        in cutline.score(PREDICTIONS, data, against=PREDICTIONS | {"x.jpg": "a"}).warnings[0]
    )


def test_training_images_cause_a_warning(data):
    all_predictions = PREDICTIONS | {"10.jpg": "a dog"}
    assert "1 of these 4 images are training" in cutline.score(all_predictions, data).warnings[0]
    assert cutline.score(all_predictions, data, split="test").extra == ["images/10.jpg"]


def test_cider_of_one_image_is_none_with_a_warning(data):
    for pairs in (False, True):
        result = cutline.score(["a red fox"], [ROWS[0]["caption"]], pairs=pairs)
        assert result.scores["cider"] is None
        assert "Pass one as frequencies" in result.warnings[0]
    assert cutline.score(["a red fox"], [ROWS[0]["caption"]], frequencies=data).scores["cider"] > 1


def test_pairs_are_scored_as_images_with_one_reference(data):
    single_references = [
        (PREDICTIONS[row["file_name"]], text) for row in ROWS[:3] for text in row["caption"]
    ]
    paired = cutline.score(PREDICTIONS, data, pairs=True, facts=["pet"])
    assert paired.scores == pytest.approx(
        cutline.score(*zip(*single_references, strict=True)).scores
    )
    assert paired.facts == {"pet": 0.5}


def test_paired_test_against_itself_finds_no_difference(data):
    tests = cutline.score(PREDICTIONS, data, against=PREDICTIONS).against.values()
    assert {(test.difference, test.p_value) for test in tests} == {(0, 1)}


@pytest.mark.parametrize("options", [{"samples": -1}, {"samples": 100_001}, {"seed": -1}])
def test_invalid_bootstrap_option_is_named(data, options):
    [(name, value)] = options.items()
    with pytest.raises(CutlineError, match=f"{name}={value} must be"):
        cutline.score(PREDICTIONS, data, **options)


HYPOTHESES = {7: "a red fox", 3: "A big dog", 5: "soup"}
REFERENCES = {3: ["The grey cat.", "A big cat."], 5: ["A bowl of soup."], 7: ["A fox.", "Red fox!"]}


def list_annotations(captions):
    return [
        {"image_id": key, "caption": text}
        for key, texts in captions.items()
        for text in ([texts] if isinstance(texts, str) else texts)
    ]


def group_annotations(captions):
    return {key: list_annotations({key: texts}) for key, texts in captions.items()}


@pytest.mark.parametrize(
    "convert_captions",
    [
        lambda captions: {
            key: [row["caption"] for row in rows]
            for key, rows in group_annotations(captions).items()
        },
        group_annotations,
        list_annotations,
        lambda captions: {"annotations": list_annotations(captions)},
        lambda captions: types.SimpleNamespace(imgToAnns=group_annotations(captions)),
        lambda captions: pd.DataFrame(list_annotations(captions)),
        lambda captions: pd.Series([captions[key] for key in HYPOTHESES]),
        lambda captions: ((f"{key}.jpg", texts) for key, texts in captions.items()),
    ],
)
def test_toolkit_objects_and_tables_give_the_same_scores(convert_captions):
    expected = cutline.score(HYPOTHESES, REFERENCES, samples=0).scores
    result = cutline.score(convert_captions(HYPOTHESES), convert_captions(REFERENCES), samples=0)
    assert result.scores == pytest.approx(expected)


@pytest.mark.parametrize(
    ("predictions", "references", "message"),
    [
        ({1: ["a", "b"]}, {1: ["a"]}, "must be one string. These are not: 1"),
        ({1: "a"}, {1: [{"text": "a"}]}, "reference for 1 must be a string"),
        ([float("nan")], ["a"], "prediction for 0 must be a string"),
        ({1: "a", "1": "b"}, {1: "a"}, "Two predictions have the key 1"),
        (None, ["a"], "not NoneType"),
    ],
)
def test_malformed_objects_are_rejected(predictions, references, message):
    with pytest.raises(CutlineError, match=message):
        cutline.score(predictions, references)


def test_one_dataframe_holds_predictions_references_and_frequencies():
    frame = pd.DataFrame({"id": [1, 2], "caption": ["A fox.", "A cat."], "mine": ["fox", "a cat"]})
    result = cutline.score(frame, frame, prediction_column="mine", frequencies=frame)
    assert [row.caption for row in result.per_picture] == ["fox", "a cat"]


def test_chinese_gets_partial_credit_and_a_warning():
    result = cutline.score(["一只狗在跑", "两只猫"], ["一只狗在草地上跑。", "两只猫睡觉。"])
    assert 0.3 < result.scores["rouge_l"] < 1
    assert "English only" in result.warnings[0]


def test_report_escapes_markup_and_table_preserves_captions(data, tmp_path):
    predictions = PREDICTIONS | {"images/8.jpg": "<script>alert(1)</script>"}
    cutline.score(
        predictions,
        data,
        by=["pet"],
        against=PREDICTIONS,
        report=tmp_path / "r.html",
        output=tmp_path / "s.jsonl",
    )
    page = (tmp_path / "r.html").read_text("utf-8")
    assert page.index("&lt;script&gt;alert") < page.index("a red\nfox")  # lowest score first
    assert [row["caption"] for row in read_jsonl(tmp_path / "s.jsonl")] == list(
        predictions.values()
    )


def test_evaluate_equals_caption_then_score_on_the_test_split(model, deck, run):
    predictions = {
        row.file_name: row.caption for row in cutline.caption(deck, model, split="test").captions
    }
    result = cutline.evaluate(model, deck)
    assert result == cutline.score(predictions, deck, split="test", model=model)
    assert result.pictures == run.pictures["test"]
    assert "trained on" in cutline.evaluate(model, deck, split="train").warnings[0]


def test_evaluate_excludes_training_images(model, deck, run, tmp_path):
    rows = [
        {"file_name": sample.name, "caption": sample.captions, "split": "test"}
        for sample in cutline.read_dataset(deck).items
    ]
    result = cutline.evaluate(
        model, write_jsonl(tmp_path / "t.jsonl", rows), reading=cutline.Reading(images=deck)
    )
    assert result.pictures == len(rows) - run.pictures["train"]
    assert "Excluded" in result.warnings[0]


def test_similarity_prefers_the_matching_caption(default_encoder, deck):
    dataset = cutline.read_dataset(deck)
    red_cards = dataset.with_items(
        [sample for sample in dataset.items if sample.columns["type"] == "Ember"][:3]
    )
    matching, unrelated = (
        {sample.name: text for sample in red_cards.items}
        for text in ("a red trading card", "a horse")
    )
    test = cutline.score(matching, red_cards, against=unrelated, similarity=True).against[
        "siglip_similarity"
    ]
    assert test.difference > 0.05
