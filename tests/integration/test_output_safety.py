"""No output replaces an input or hides human annotations, and no model holds training data."""

import json
import re
import shutil
from pathlib import Path

import pytest
from support import read_directory_contents, read_jsonl, write_jsonl

import cutline
from cutline import CutlineError, Reading, classify, complexity
from cutline.utils.atomic_io import atomic_write_directory

STORED = Path(__file__).parents[1] / "stored" / "v1"
HUMAN_CAPTION = "Written by a person."


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """The stored models and dataset, and `clean`: a dataset in a directory that Cutline wrote."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "workspace"))
    with atomic_write_directory(Path("clean")) as directory:
        shutil.copytree("cards", directory, dirs_exist_ok=True)
        shutil.copy("recipe.toml", directory)
        shutil.copy("captions.jsonl", directory / "predictions.jsonl")
    rows = read_jsonl(Path("cards/metadata.jsonl"))
    write_jsonl(
        Path("outer.jsonl"), [row | {"file_name": f"clean/{row['file_name']}"} for row in rows]
    )
    Path("linked").mkdir()
    for path in Path("cards").iterdir():
        Path("linked", path.name).symlink_to(Path("..", "clean", path.name))
    Path("alias").symlink_to("clean")
    Path("hard-link.jsonl").hardlink_to("captions.jsonl")
    return Path.cwd()


@pytest.fixture
def images(workspace):
    directory = Path("photos", "cats")
    directory.mkdir(parents=True)
    for name, source in zip("ab", sorted(Path("cards").glob("*.jpg")), strict=False):
        shutil.copy(source, directory / f"{name}.jpg")
    return directory


def assert_refused(workspace, command, message):
    before = read_directory_contents(workspace)
    with pytest.raises(CutlineError, match=message):
        command()
    assert read_directory_contents(workspace) == before


def read_captions(directory):
    return [sample.captions for sample in cutline.read_dataset(directory).items]


DIRECTORY_COMMANDS = {
    "audit": cutline.audit,
    "train": cutline.train,
    "tune": cutline.tune,
    "inspect": cutline.inspect,
    "classify train": classify.train,
    "complexity learn": complexity.learn,
    "stress": lambda data, output, **options: classify.stress(
        data, "head", output=output, **options
    ),
    "export": lambda data, output, **options: cutline.export("model", output, data=data, **options),
    "review": lambda data, output, **options: cutline.review(
        data, output=output, answers="answers.jsonl", summary=True, **options
    ),
}
FILE_COMMANDS = {
    "caption": lambda data, **options: cutline.caption(data, "model", **options),
    "evaluate": lambda data, **options: cutline.evaluate("model", data, **options),
    "score": lambda data, **options: cutline.score("captions.jsonl", data, **options),
    "embed": lambda data, **options: cutline.embed(data, "model", **options),
    "classify predict": lambda data, **options: classify.predict(data, "head", **options),
    "complexity measure": complexity.measure,
    "complexity predict": lambda data, **options: complexity.predict(data, "complexity", **options),
}


@pytest.mark.parametrize("name", DIRECTORY_COMMANDS)
def test_no_output_directory_holds_an_input(workspace, name):
    for data, output, reading in (
        ("clean", "clean", Reading()),
        ("clean", "alias", Reading()),
        (cutline.read_dataset("alias"), "clean", Reading()),
        ("outer.jsonl", "clean", Reading()),
        ("linked", "clean", Reading()),
        ("cards/metadata.jsonl", "clean", Reading(images="clean")),
        ("cards", "clean", Reading(join=["clean/metadata.jsonl"])),
    ):
        before = read_directory_contents(workspace)
        with pytest.raises(CutlineError, match="inputs are never changed"):
            DIRECTORY_COMMANDS[name](data, output, overwrite=True, reading=reading)
        assert read_directory_contents(workspace) == before


@pytest.mark.parametrize("name", FILE_COMMANDS)
def test_no_output_table_replaces_an_input_or_annotations(workspace, name):
    import pyarrow.parquet

    table = pyarrow.Table.from_pylist(read_jsonl(Path("cards/metadata.jsonl")))
    Path("cards/metadata.jsonl").unlink()
    Path("tables").mkdir()
    for path in ("cards/human.parquet", "tables/join.parquet"):
        pyarrow.parquet.write_table(table, path)
    for data, output, reading in (
        ("cards", "cards/human.parquet", Reading()),
        ("cards/human.parquet", "cards/human.parquet", Reading()),
        ("clean", "cards/human.parquet", Reading()),
        ("cards", "cards/metadata.parquet", Reading()),
        ("cards", "tables/join.parquet", Reading(join=["tables/join.parquet"])),
        (
            cutline.read_dataset("tables/join.parquet", Reading(images="cards")),
            "tables/join.parquet",
            Reading(),
        ),
    ):
        before = read_directory_contents(workspace)
        with pytest.raises(CutlineError, match=r"inputs are never changed|instead of"):
            FILE_COMMANDS[name](data, output=output, overwrite=True, reading=reading)
        assert read_directory_contents(workspace) == before


OTHER_INPUTS = {
    "recipe": lambda: cutline.train("cards", "clean", recipe="clean/recipe.toml", overwrite=True),
    "from": lambda: cutline.tune("cards", "model", from_model="model", overwrite=True),
    "export": lambda: cutline.export("model", "model", overwrite=True),
    "inspected model": lambda: cutline.inspect("cards", "model", model="model", overwrite=True),
    "blank": lambda: cutline.audit("cards", "clean", blank="clean/card-002.jpg", overwrite=True),
    "model file": lambda: cutline.caption(
        "cards", cutline.load("model"), output="model/cutline.json", overwrite=True
    ),
    "evaluated model file": lambda: cutline.evaluate(
        cutline.load("model"), "cards", output="model/split.jsonl", overwrite=True
    ),
    "classifier file": lambda: classify.predict(
        "cards", "head", output="head/classifier.json", overwrite=True
    ),
    "hard link": lambda: cutline.score(
        "captions.jsonl", "cards", output="hard-link.jsonl", overwrite=True
    ),
    "image": lambda: cutline.score(
        "captions.jsonl", "cards", report="cards/card-002.jpg", overwrite=True
    ),
    "predictions": lambda: cutline.review(
        "cards",
        "clean/predictions.jsonl",
        output="clean",
        answers="answers.jsonl",
        summary=True,
        overwrite=True,
    ),
}


@pytest.mark.parametrize("name", OTHER_INPUTS)
def test_no_output_replaces_another_type_of_input(workspace, name):
    assert_refused(workspace, OTHER_INPUTS[name], "inputs are never changed")


def test_two_outputs_cannot_share_a_path(workspace):
    def run_score():
        cutline.score("captions.jsonl", "cards", output="a.json", report="a.json")

    assert_refused(workspace, run_score, "overlap")


def test_results_in_a_dataset_can_be_replaced_and_hide_no_sidecar(images):
    for name in "ab":
        (images / f"{name}.txt").write_text(HUMAN_CAPTION)
    for _ in range(2):
        for output in ("photos/results.csv", "photos/results.json"):
            cutline.caption("photos", "model", output=output, overwrite=True)
        for output in ("photos/vectors.npy", "photos/atlas.parquet"):
            cutline.embed("photos", "model", output=output, overwrite=True)
    shutil.copy("answers.jsonl", "photos")
    shutil.copy("photos/results.csv", "photos/metadata.csv")
    assert read_captions("photos") == [(HUMAN_CAPTION,)] * 2


def test_generated_metadata_is_read_only_without_human_captions(workspace, images):
    generated = cutline.caption("photos", "model", output="photos/metadata.csv").captions
    assert read_captions("photos") == [(row.caption,) for row in generated]
    assert cutline.read_dataset("photos").get_column("label") == ["cats", "cats"]
    assert_refused(workspace, lambda: cutline.caption("photos", "model", txt=True), "instead of")
    write_jsonl(Path("photos/human.jsonl"), [{"file_name": "a.jpg", "caption": HUMAN_CAPTION}])
    assert read_captions("photos") == [(HUMAN_CAPTION,)]


@pytest.mark.parametrize("sidecar", ["a.caption", "a.jpg.txt", "a.JPG.Caption", "a.Txt"])
def test_txt_shadows_no_sidecar(images, sidecar):
    (images / sidecar).write_text(HUMAN_CAPTION)
    (generated,) = cutline.caption("photos", "model", txt=True).captions
    assert read_captions("photos") == [(HUMAN_CAPTION,), (generated.caption,)]
    assert {path.name for path in images.iterdir()} == {"a.jpg", "b.jpg", "b.txt", sidecar}


def test_captions_are_written_without_a_usable_cache(images, monkeypatch):
    monkeypatch.setenv("CUTLINE_CACHE", str(images.resolve() / "a.jpg"))
    cutline.caption("photos", "model", output="out/captions.jsonl")
    assert len(read_jsonl(Path("out/captions.jsonl"))) == 2
    assert [path.name for path in Path("out").iterdir()] == ["captions.jsonl"]


def test_a_report_replaces_no_file_of_the_user(workspace):
    Path("new-report.html").write_text("<title>Notes</title>")
    assert_refused(
        workspace, lambda: cutline.train("cards", "new", overwrite=True), "did not write"
    )


def test_no_model_holds_an_image_a_caption_a_file_name_or_a_path(workspace):
    rows = read_jsonl(Path("cards/metadata.jsonl"))
    # The parent model trained on these validation images, so a warning names them.
    splits = {"train": "validation", "validation": "train", "test": "test"}
    rows = [row | {"split": splits[row["split"]]} for row in rows]
    write_jsonl(Path("cards/metadata.jsonl"), [*rows, rows[0] | {"file_name": "card-999.jpg"}])
    data, settings = workspace / "cards", {"epochs": 1}
    result = cutline.train(data, "new", from_model=workspace / "model", settings=settings)
    assert "card-002.jpg" in result.warnings[0]
    assert "data:image" in Path("new-report.html").read_text("utf-8")
    assert json.loads(Path("new/training.json").read_bytes())["skipped"] == [{"kind": "missing"}]
    cutline.export(workspace / "model", "new-export", precision="float")
    classify.train(data, "new-head", encoder=str(workspace / "encoder"), augment=False)
    assert Path("new-head-report.html").is_file()
    private = [str(workspace), str(Path(cutline.__file__).parent), "data:image"]
    private += {row["caption"] for row in rows}
    pattern = re.compile("|".join([r"card-\d{3}", *map(re.escape, private)]).encode())
    for directory in ("new", "new-export", "new-head"):
        assert [
            path for path in Path(directory).iterdir() if pattern.search(path.read_bytes())
        ] == []
