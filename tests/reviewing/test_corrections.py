import json
import random
import shutil

import pytest
from review_support import ANIMALS, find_entry, list_pending_names, save_caption
from support import read_directory_contents, read_jsonl, write_jsonl, write_random_image

import cutline
from cutline.reviewing.corrections import ConflictError
from cutline.reviewing.search import CaptionFilter, Replacement


def remove_new_keys(path):
    """Reduce an answers file to the keys that the first release wrote."""
    rows = read_jsonl(path)
    write_jsonl(
        path, [{k: v for k, v in row.items() if k not in ("image", "reference")} for row in rows]
    )


def test_flagged_predictions_come_first_by_urgency_and_the_rest_by_confidence(workspace):
    reasons = [["likely_wrong"], ["truncated"], ["likely_wrong", "contradicts_column: side"]]
    reasons += [["unfamiliar_image"], ["repeats"], [], [], ["likely_wrong"]]
    probabilities = [0.9, 0, 0, 0, 0, 0, 0, 0.6]
    workspace.write_predictions(
        "flagged", ANIMALS, review_reasons=reasons, error_probability=probabilities
    )
    names = list_pending_names(workspace.open_session("flagged"))
    assert names == [f"{index}.jpg" for index in (2, 4, 1, 3, 0, 7, 6, 5)]


def test_opening_reads_no_image_but_the_answered_ones(workspace):
    save_caption(workspace.open_session("good"), "3.jpg")
    images = workspace.open_session("good").corrections.images
    assert [image.sample.name for image in images if image.content_hash] == ["3.jpg"]


def test_leases_keep_raters_apart_until_they_expire(workspace, monkeypatch):
    leases = workspace.open_session("good").leases
    first, second = (leases.lease_next_entry(name, name) for name in ("ana", "bo"))
    assert (first.image.sample.name, second.image.sample.name) == ("7.jpg", "6.jpg")
    monkeypatch.setattr("cutline.reviewing.leases._LEASE_SECONDS", -1)
    leases.acquire_lease(first, "ana", "ana")
    assert leases.lease_next_entry("cy", "cy") is first


def test_missing_image_leaves_the_queue(workspace):
    session = workspace.open_session("good")
    (workspace.data / "7.jpg").unlink()
    assert session.leases.lease_next_entry("tab", "ana").image.sample.name == "6.jpg"
    assert session.corrections.count_pending() == 7


def test_answers_survive_a_truncated_line_and_the_dataset_is_unchanged(workspace):
    workspace.write_references()
    original_files = read_directory_contents(workspace.data)
    save_caption(workspace.open_session("good"), "7.jpg", " a\xa0mallard,\r\n\r\n  diving\n")
    with workspace.answers.open("ab") as file:
        file.write(b'{"question": "cut sh')
    save_caption(workspace.open_session("good"), "6.jpg")
    result = workspace.summarize("good", output=workspace.output)
    assert workspace.read_output() == {
        "6.jpg": ("a goat in a wood", "confirmed"),
        "7.jpg": ("a\xa0mallard,\n\n  diving", "human"),
    }
    assert (result.corrected, result.confirmed, result.unreviewed) == (1, 1, 6)
    assert read_directory_contents(workspace.data) == original_files


def test_failed_write_changes_neither_the_file_nor_the_state(workspace, monkeypatch):
    save_caption(session := workspace.open_session("good"), "0.jpg")
    content = workspace.answers.read_bytes()

    def fail_sync(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", fail_sync)
    with pytest.raises(OSError, match="No space"):
        save_caption(session, "1.jpg", "a kitten")
    assert workspace.answers.read_bytes() == content
    assert not find_entry(session, "1.jpg").is_reviewed


def test_confirmed_draft_is_added_to_the_human_captions(workspace):
    workspace.write_references([["one", "two", "three"]] + [[]] * 7)
    save_caption(workspace.open_session("good"), "0.jpg")
    workspace.summarize("good", output=workspace.output)
    [row] = read_jsonl(workspace.output / "metadata.jsonl")
    assert row["caption"] == ["one", "two", "three", "a dog in a wood"]
    assert (row["caption_source"], row["source_of_each"]) == (
        "human",
        "human human human confirmed",
    )
    assert cutline.read_dataset(workspace.output).items[0].captions == tuple(row["caption"])


@pytest.mark.parametrize("is_first_release", [False, True])
@pytest.mark.parametrize("later_systems", [["good"], ["bad"], []])
def test_corrections_outlast_regenerated_drafts(workspace, later_systems, is_first_release):
    workspace.write_references([["a dog"]] + [[]] * 7)
    save_caption(workspace.open_session(), "0.jpg", "a hound")
    session = workspace.open_session("good")
    save_caption(session, "1.jpg", "a kitten")
    save_caption(session, "2.jpg")
    if is_first_release:
        remove_new_keys(workspace.answers)
    workspace.write_predictions("good", ANIMALS)
    result = workspace.summarize(*later_systems, output=workspace.output)
    assert workspace.read_output() == {
        "0.jpg": ("a hound", "human"),
        "1.jpg": ("a kitten", "human"),
        "2.jpg": ("a bird in a wood", "confirmed"),
    }
    assert (result.corrected, result.confirmed, result.other_answers) == (2, 1, 0)


@pytest.mark.parametrize("is_first_release", [False, True])
def test_correction_follows_the_content_and_not_the_name(workspace, is_first_release):
    (workspace.data / "metadata.jsonl").unlink()
    session = workspace.open_session()
    save_caption(session, "0.jpg", "renamed")
    save_caption(session, "1.jpg", "replaced")
    if is_first_release:
        remove_new_keys(workspace.answers)
    shutil.move(workspace.data / "0.jpg", workspace.data / "moved.jpg")
    write_random_image(workspace.data / "1.jpg", seed=99)
    assert workspace.summarize(output=workspace.output).other_answers == 1
    assert workspace.read_output() == {"moved.jpg": ("renamed", "human")}


def test_without_predictions_uncaptioned_images_precede_each_reference(workspace):
    workspace.write_references([["a dog", "a hound"], []])
    session = workspace.open_session()
    first, *others = (entry.text for entry in session.corrections.list_pending())
    assert (first, sorted(others)) == ("", ["a dog", "a hound"])
    assert session.questions.modes == ["correct", "rate"]
    save_caption(session, "0.jpg", "a puppy")
    workspace.summarize(output=workspace.output)
    assert workspace.read_output() == {"0.jpg": (["a puppy", "a hound"], "human")}


def test_save_over_an_unseen_change_is_a_conflict_and_a_repeated_save_is_not(workspace):
    session = workspace.open_session("good")
    entry, draft = find_entry(session, "0.jpg"), "a dog in a wood"
    for _ in range(2):
        session.corrections.save_caption(entry, "ana", draft, "a hound", draft)
    with pytest.raises(ConflictError):
        session.corrections.save_caption(entry, "bo", draft, "a puppy", draft)
    assert session.corrections.accept_captions({entry: draft}, "bo") == 0
    assert entry.text == "a hound"


def test_acceptance_rate_counts_single_reviews_of_drafts(workspace, monkeypatch):
    monkeypatch.setattr("cutline.reviewing.corrections._RECENT_DRAFT_COUNT", 3)
    session = workspace.open_session("good")
    for index, text in enumerate([None, "edited", None, "edited"]):
        save_caption(session, f"{index}.jpg", text)
    entry = find_entry(session, "5.jpg")
    session.corrections.accept_captions({entry: entry.text}, "ana")
    assert session.corrections.count_recent_acceptances() == (1, 3)


def test_replacement_reviews_no_draft_and_undo_keeps_later_edits(workspace):
    workspace.write_references()
    corrections = (session := workspace.open_session("good")).corrections
    save_caption(session, "0.jpg")
    changes = Replacement("wood", "forest").plan_changes(corrections.entries[:4])
    save_caption(session, "3.jpg", "edited after the preview")
    assert corrections.apply_changes(changes, "ana") == 3
    session.exporter.export_dataset(include_drafts=True)
    assert list(workspace.read_output().values())[:2] == [
        ("a dog in a forest", "human"),
        ("a cat in a forest", "machine"),
    ]
    save_caption(session, "2.jpg", "edited after the replacement")
    corrections.undo_batch(corrections.find_last_batch("ana").id, "ana")
    session.exporter.export_dataset(include_drafts=True)
    assert list(workspace.read_output().values())[:4] == [
        ("a dog in a wood", "confirmed"),
        ("a cat in a wood", "machine"),
        ("edited after the replacement", "human"),
        ("edited after the preview", "human"),
    ]


@pytest.mark.parametrize("seed", range(5))
def test_reopening_restores_the_state_after_any_actions(workspace, monkeypatch, seed):
    monkeypatch.setattr("os.fsync", lambda _: None)
    rng, session = random.Random(seed), workspace.open_session(*["good"] * (seed % 2))
    corrections = session.corrections
    for step in range(40):
        entries, action = rng.sample(corrections.entries, 3), rng.randrange(8)
        if action == 0:
            save_caption(session, entries[0].image.sample.name, rng.choice([None, f"a {step}"]))
        elif action < 3:
            corrections.accept_captions({entry: entry.text for entry in entries}, "ana")
        elif action < 5:
            corrections.apply_changes(Replacement("a ", f"{step} a ").plan_changes(entries), "ana")
        elif batch := corrections.find_last_batch("ana"):
            corrections.undo_batch(batch.id, "ana")
        reopened = workspace.open_session(*["good"] * (seed % 2))
        assert list_pending_names(reopened) == list_pending_names(session)
        assert [(entry.text, entry.caption_source) for entry in reopened.corrections.entries] == [
            (entry.text, entry.caption_source) for entry in corrections.entries
        ]


@pytest.mark.parametrize(
    ("fields", "expected_indices"),
    [
        ({"query": "WOOD a go"}, [6]),
        ({"query": "3.jpg"}, [3]),
        ({"status": "corrected"}, [0]),
        ({"flag": "any"}, [1, 2]),
        ({"flag": "contradicts_column"}, [2]),
        ({"column": "side", "value": "l", "status": "unreviewed"}, [2, 4, 6]),
    ],
)
def test_filters(workspace, fields, expected_indices):
    reasons = [[], ["repeats"], ["contradicts_column: side"]] + [[]] * 5
    captions = [f"a {animal} in a wood" for animal in ANIMALS]
    workspace.write_predictions("good", captions, review_reasons=reasons)
    save_caption(session := workspace.open_session("good"), "0.jpg", "a hound")
    entries = CaptionFilter(**fields).select_entries(session.corrections.entries)
    assert [entry.index for entry in entries] == expected_indices


@pytest.mark.parametrize(
    ("replacement", "expected"),
    [
        (Replacement("cat", "dog"), ["dog (dogs) sdogter"]),
        (Replacement("cat", "dog", match_case=True), ["Cat (dogs) sdogter"]),
        (Replacement("cat", r"\1", whole_words=True), [r"\1 (cats) scatter"]),
        (Replacement("(cats) ", ""), ["Cat scatter"]),
        (Replacement(".", "x"), []),
        (Replacement("", "x"), []),
        (Replacement("Cat (cats) scatter", " "), []),
        (Replacement("t", "x" * 9000), []),
    ],
)
def test_replacement_is_literal_and_leaves_a_valid_caption(workspace, replacement, expected):
    workspace.write_predictions("good", ["Cat (cats) scatter"])
    entries = workspace.open_session("good").corrections.entries
    assert [change.after for change in replacement.plan_changes(entries)] == expected


def test_answers_file_keeps_its_documented_keys(workspace):
    save_caption(workspace.open_session("good"), "0.jpg", "a hound")
    header, line = workspace.answers.read_text().splitlines()
    assert header == '{"cutline_answers": 1}'
    documented_keys = {"question", "rater", "mode", "file_name", "captions", "value", "time"}
    assert documented_keys <= set(json.loads(line))
