import shutil
from collections import Counter

import pytest
from PIL import Image
from support import read_directory_contents, write_jsonl

import cutline
from cutline import CutlineError
from cutline.data.synthetic import draw_card_back, write_deck

EXPECTED_BLANKS = {f"card-{index:03}.jpg" for index in range(60, 65)} | {"white.png"}


@pytest.fixture(scope="module")
def defective_deck(tmp_path_factory, default_encoder):
    directory = tmp_path_factory.mktemp("defective")
    write_deck(directory, 60, blank_count=5, duplicate_count=2)
    rows = [
        {
            "file_name": sample.name,
            "caption": sample.captions[0],
            "type": sample.columns["type"],
            "split": "train",
        }
        for sample in cutline.read_dataset(directory).items
    ]
    (directory / "metadata.csv").unlink()
    rows[65]["caption"] = "Another caption for the very first card of the whole deck."
    rows[66]["split"] = "test"
    rows[5]["caption"] = ""
    rows[6]["caption"] = "Two horses eat <b>grass</b> beside a farm in the snowy mountains."
    Image.new("RGB", (90, 90), "white").save(directory / "white.png")
    Image.open(directory / "card-007.jpg").convert("L").save(directory / "card-007.jpg")
    Image.open(directory / "card-008.jpg").resize((30, 42)).save(directory / "card-008.jpg")
    (directory / "bad.jpg").write_bytes(b"no")
    rows += [rows[9] | {"file_name": name} for name in ("white.png", "bad.jpg", "gone.jpg")]
    write_jsonl(directory / "metadata.jsonl", rows)
    return directory


def get_file_names(result, kind):
    return {finding.file_name for finding in result.findings if finding.kind == kind}


def test_each_defect_is_found_and_the_output_is_clean(defective_deck, tmp_path):
    original_contents = read_directory_contents(defective_deck)
    result = cutline.audit(defective_deck, tmp_path / "out")
    for kind, names in {
        "blank": EXPECTED_BLANKS,
        "duplicate": {"card-065.jpg", "card-001.jpg"},
        "leak": {"card-001.jpg"},
        "unreadable": {"bad.jpg"},
        "missing": {"gone.jpg"},
        "empty_caption": {"card-005.jpg"},
        "caption_mismatch": {"card-006.jpg", "card-065.jpg"},
        "greyscale": {"card-007.jpg"},
        "tiny": {"card-008.jpg"},
    }.items():
        assert get_file_names(result, kind) == names, kind
    cleaned = {sample.name: sample for sample in cutline.read_dataset(tmp_path / "out").items}
    assert len(cleaned) == result.kept == 60
    assert (len(cleaned["card-000.jpg"].captions), cleaned["card-066.jpg"].split) == (2, "test")
    assert all(sample.columns["type"] and sample.path.is_file() for sample in cleaned.values())
    assert "&lt;b&gt;grass" in (tmp_path / "out" / "report.html").read_text("utf-8")
    assert read_directory_contents(defective_deck) == original_contents
    second_result = cutline.audit(tmp_path / "out", tmp_path / "second", fit=False)
    assert not second_result.counts.keys() & {"blank", "duplicate", "leak", "missing", "unreadable"}
    with pytest.raises(CutlineError, match="never changed"):
        cutline.audit(tmp_path / "out", tmp_path / "out", overwrite=True)


@pytest.mark.parametrize("rule", [{}, {"blank_cosine": 0.85}])
def test_a_single_blank_needs_an_example(defective_deck, tmp_path, rule):
    dataset = cutline.read_dataset(defective_deck)
    dataset = dataset.with_items(dataset.items[10:61])
    draw_card_back().resize((900, 1260)).save(example := tmp_path / "back.png")
    assert not get_file_names(cutline.audit(dataset, tmp_path / "without", fit=False), "blank")
    result = cutline.audit(dataset, tmp_path / "with", blank=example, fit=False, **rule)
    assert get_file_names(result, "blank") == {"card-060.jpg"}


def test_copies_of_a_blank_are_blanks_under_the_strictest_rule(defective_deck, tmp_path):
    strict = {"blank": defective_deck / "card-062.jpg", "blank_cosine": 0.9999}
    assert (
        get_file_names(
            cutline.audit(defective_deck, tmp_path / "out", fit=False, **strict), "blank"
        )
        == EXPECTED_BLANKS
    )


def test_swatches_are_not_blanks(default_encoder, tmp_path):
    for color in ("red", "green", "blue", "white"):
        Image.new("RGB", (70, 70), color).save(tmp_path / f"{color}.png")
    assert cutline.audit(tmp_path, tmp_path / "out").kept == 4


def test_splits_can_be_stratified_held_out_and_kept(defective_deck, tmp_path):
    def audit_and_read(name, source=defective_deck, **options):
        cutline.audit(source, tmp_path / name, fit=False, resplit=True, **options)
        return cutline.read_dataset(tmp_path / name).items

    with pytest.raises(CutlineError, match="resplit=True"):
        cutline.audit(defective_deck, tmp_path / "no", ratios="50/25/25")
    stratified = audit_and_read("stratified", ratios="50/25/25", stratify="type")
    assert len({(sample.columns["type"], sample.split) for sample in stratified}) == 15
    assert Counter(sample.split for sample in stratified)["train"] == pytest.approx(30, abs=4)
    held_out = audit_and_read("held-out", ratios=(3, 1, 1), hold_out="type")
    assert len({(sample.columns["type"], sample.split) for sample in held_out}) == 5
    assert {sample.split for sample in held_out} == {"train", "validation", "test"}
    preserved = audit_and_read("kept", seed=5, keep_splits=tmp_path / "stratified")
    assert [sample.split for sample in preserved] == [sample.split for sample in stratified]


def test_a_dataset_needs_one_readable_image(defective_deck, tmp_path):
    (directory := tmp_path / "one").mkdir()
    shutil.copy(defective_deck / "bad.jpg", directory)
    with pytest.raises(CutlineError, match=r"No image .* bad\.jpg"):
        cutline.audit(directory, tmp_path / "out")
    shutil.copy(defective_deck / "card-000.jpg", directory)
    assert cutline.audit(directory, tmp_path / "out").splits == {"train": 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": ["tinny"]}, "keep='tinny' is not one of"),
        ({"blank_cosine": 0.9}, "require an example image in blank"),
        ({"blank": "back.png", "blank_cosine": 1.5}, "blank_cosine=1.5 must be"),
    ],
)
def test_an_invalid_argument_is_named(tmp_path, options, message):
    with pytest.raises(CutlineError, match=message):
        cutline.audit(tmp_path, tmp_path / "out", **options)
