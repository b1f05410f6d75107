import shutil
from collections import Counter
from dataclasses import replace

import pytest
from support import read_directory_contents, read_jsonl, run_cli, write_jsonl, write_random_image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import cutline
from cutline import CutlineError
from cutline.data.images import hash_image_file
from cutline.data.names import anonymize_image_name
from cutline.training import loop
from cutline.training.checkpoint import CheckpointManager
from cutline.training.training_data import TrainingData


def test_model_learns_to_use_the_image(run, deck):
    assert run.shuffled_loss > 1.5 * run.validation_loss
    assert run.validation_loss == min(epoch["validation"]["loss"] for epoch in run.history)
    assert cutline.evaluate(run.model, deck, facts=["type"]).facts["type"] > 0.8


def test_model_directory_contains_no_local_path(deck, recipe, tmp_path, tmp_path_factory):
    paths = [*sorted(deck.glob("*.jpg"))[:20], deck / "missing.jpg"]
    table = write_jsonl(
        tmp_path / "t.jsonl", [{"image": str(path), "caption": path.stem} for path in paths]
    )
    options = {"settings": {"epochs": 1}, "reading": cutline.Reading(allow_outside=True)}
    model = cutline.train(table, tmp_path / "model", recipe=recipe, **options).model
    base_name = tmp_path_factory.getbasetemp().name.encode()
    assert anonymize_image_name("https://example.com/a/b.jpg?token=secret") == "b.jpg"
    assert [
        path.name
        for path, content in read_directory_contents(model).items()
        if base_name in content
    ] == []


def test_resumed_run_gives_identical_weights(model, deck, recipe, tmp_path, monkeypatch):
    save, output = CheckpointManager.save, tmp_path / "model"

    def save_and_interrupt(self, phase, module, optimizer, state):
        if state.step == 20:
            save(self, phase, module, optimizer, state)
            raise KeyboardInterrupt

    def run_training(data=deck, **options):
        cutline.train(data, output, recipe=recipe, device="cpu", **options)

    with monkeypatch.context() as patch:
        patch.setattr(loop, "_get_checkpoint_interval", lambda module: -1)
        patch.setattr(CheckpointManager, "save", save_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            run_training()
    with pytest.raises(CutlineError, match="has not finished"):
        cutline.load(output)
    with pytest.raises(CutlineError, match="resume=True"):
        run_training()
    dataset = cutline.read_dataset(deck)
    with pytest.raises(CutlineError, match="the data changed"):
        run_training(dataset.with_items(dataset.items[1:]), resume=True)
    with pytest.raises(CutlineError, match=r"training\.seed changed from 0 to 1"):
        run_training(settings={"seed": 1}, resume=True)
    run_training(resume=True)
    weights = "captioner.safetensors"
    assert (output / weights).read_bytes() == (model / weights).read_bytes()
    assert sorted(tmp_path.iterdir()) == [output, tmp_path / "model-report.html"]


def test_invalid_samples_are_skipped_and_duplicates_share_a_split(deck, recipe, tmp_path):
    data = shutil.copytree(deck, tmp_path / "data")
    (data / "card-000.jpg").unlink()
    (data / "card-001.jpg").write_bytes(b"not an image")
    rows = [
        {"file_name": f"card-{index:03}.jpg", "caption": f"<b>{index}</b>"} for index in range(40)
    ]
    rows[2]["caption"] = " "
    for number in range(10, 40):
        cutline.load_picture(data / f"card-{number:03}.jpg").resize((200, 280)).save(
            data / f"{number}.png"
        )
        rows.append({"file_name": f"{number}.png", "caption": f"<b>copy {number}</b>"})
    table = write_jsonl(data / "rows.jsonl", rows)
    before = read_directory_contents(data)
    run = cutline.train(table, tmp_path / "model", recipe=recipe, settings={"epochs": 1})
    assert {sample.file_name: sample.kind for sample in run.skipped} == {
        "card-000.jpg": "missing",
        "card-001.jpg": "unreadable",
        "card-002.jpg": "empty_caption",
    }
    splits_by_hash = {row["hash"]: row["split"] for row in read_jsonl(run.model / "split.jsonl")}
    splits = {
        row["file_name"]: splits_by_hash[hash_image_file(data / row["file_name"])]
        for row in rows[3:]
    }
    assert all(splits[f"{index}.png"] == splits[f"card-{index:03}.jpg"] for index in range(10, 40))
    assert set(splits.values()) == {"train", "validation", "test"}
    assert any("distinct captions" in warning or "ignores" in warning for warning in run.warnings)
    assert "Reference: &lt;b&gt;" in (tmp_path / "model-report.html").read_text("utf-8")
    assert read_directory_contents(data) == before


def test_long_caption_is_not_truncated(recipe, tmp_path):
    caption = " ".join(f"É{index // 20}只 {index}" for index in range(100))
    rows = [
        {
            "file_name": write_random_image(tmp_path / f"{index}.png", index).name,
            "caption": caption,
            "split": split,
        }
        for index, split in enumerate(["train"] * 4 + ["val"])
    ]
    settings = {"epochs": 150, "dropout": 0, "label_smoothing": 0, "rate": 0.01}
    table = write_jsonl(tmp_path / "metadata.jsonl", rows)
    run = cutline.train(table, tmp_path / "model", recipe=recipe, settings=settings)
    assert cutline.load(run.model).caption(tmp_path / "0.png") == caption


def test_invalid_input_is_rejected_before_training(deck, model, tmp_path, monkeypatch):
    dataset, output = cutline.read_dataset(deck), tmp_path / "new"
    uncaptioned = dataset.with_items(replace(sample, captions=()) for sample in dataset.items)
    for data, target, message in (
        (deck, model, "already exists"),
        (tmp_path, output, "no images"),
        (tmp_path / "none", output, "does not exist"),
        (uncaptioned, output, "no captions"),
        (dataset.with_items(dataset.items[:2]), output, "3 or more"),
    ):
        with pytest.raises(CutlineError, match=message):
            cutline.train(data, target)

    def raise_connection_error(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.snapshot_download", raise_connection_error)
    with pytest.raises(CutlineError, match=r"Hugging Face hub failed.*no route"):
        cutline.train(deck, output, settings={"encoder": "someone/encoder"})
    assert not output.exists()


def test_limit_subsamples_and_trackers_log_the_metrics(deck, recipe, tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    options = {"settings": {"epochs": 3}, "limit": 40, "log_to": ["tensorboard", "wandb"]}
    run = cutline.train(deck, tmp_path / "model", recipe=recipe, **options)
    assert run.pictures["train"] == pytest.approx(40, abs=3)
    events = EventAccumulator(str(tmp_path / "model-logs" / "tensorboard")).Reload()
    logged = [event.value for event in events.Scalars("next word/validation loss")]
    assert logged == pytest.approx([epoch["validation"]["loss"] for epoch in run.history])
    [wandb_file] = (tmp_path / "model-logs").glob("wandb/offline-run-*/*.wandb")
    assert b"next word/validation loss" in wandb_file.read_bytes()


def test_limit_keeps_the_test_split_and_a_minimum_of_validation_images(deck):
    dataset = cutline.read_dataset(deck)
    splits = ["train"] * 100 + ["validation"] * 30 + ["test"] * 20
    split_dataset = dataset.with_items(
        replace(sample, split=split) for sample, split in zip(dataset.items, splits, strict=True)
    )
    smaller, larger = (TrainingData.load(split_dataset, None, limit).samples for limit in (10, 50))
    assert Counter(sample.split for sample, _ in smaller) == {
        "train": 10,
        "validation": 10,
        "test": 20,
    }
    assert all(pair in larger for pair in smaller)


def test_from_model_continues_training_and_inherits_the_split_records(model, deck, tmp_path):
    before, dataset = read_directory_contents(model), cutline.read_dataset(deck)
    splits = {row["hash"]: row["split"] for row in read_jsonl(model / "split.jsonl")}
    samples = [replace(sample, captions=(sample.captions[0] * 3,)) for sample in dataset.items[:60]]
    settings = {"epochs": 1, "seed": 5, "rate": 1e-6}
    run = cutline.train(
        dataset.with_items(samples), tmp_path / "new", from_model=model, settings=settings
    )
    child_splits = {row["hash"]: row["split"] for row in read_jsonl(run.model / "split.jsonl")}
    assert child_splits.items() <= splits.items()
    assert {name for name in splits if splits[name] == "train"} <= set(child_splits)
    parent, child = cutline.load(model), cutline.load(run.model)
    assert child.caption(samples[0].path) == parent.caption(samples[0].path)
    assert child.directory.config.max_length > parent.directory.config.max_length
    with pytest.raises(CutlineError, match="inputs are never changed"):
        cutline.train(deck, model, from_model=model, overwrite=True)
    assert read_directory_contents(model) == before


def test_overfit_passes_and_fails_at_a_negligible_learning_rate(deck, recipe):
    result = cutline.overfit(deck, recipe=recipe, pictures=4)
    assert result.passed
    assert [row.caption for row in result.captions] == [row.given for row in result.captions]
    failed = run_cli("overfit", deck, "--recipe", recipe, "--set", "rate=1e-9", "--steps", 10)
    assert (failed.returncode, "0 of 8" in failed.stdout) == (1, True)


def test_invalid_input_is_rejected_before_torch_is_imported(deck, tmp_path):
    arguments = [
        "train",
        deck,
        "-o",
        tmp_path / "model",
        "--set",
        "nuisance=era",
        "--device",
        "cpu",
    ]
    process = run_cli(*arguments, python=["-X", "importtime"])
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "no column 'era'" in process.stderr
    assert "pydantic" in imported
    assert "torch" not in imported
