import numpy as np
import pytest
from review_support import find_entry, list_pending_names, save_caption, wait_until
from support import write_random_image

import cutline
from cutline.reviewing.search import Replacement
from cutline.reviewing.selection import select_representatives
from cutline.reviewing.session import DraftingOptions
from cutline.reviewing.worker import WorkerProcess


def run_until_idle(session):
    while session.draft_loop.run_step():
        pass


def start_session(workspace):
    session = workspace.open_drafting_session()
    session.draft_loop.load_stored_state()
    run_until_idle(session)
    return session


def test_flagged_drafts_precede_the_spread(workspace, worker):
    worker.review_reasons = {"1.jpg": ["truncated"], "2.jpg": ["repeats"]}
    (workspace.data / "metadata.jsonl").unlink()
    session = workspace.open_session(drafting=DraftingOptions())
    session.draft_loop.load_stored_state()
    run_until_idle(session)
    assert list_pending_names(session) == [f"{index}.jpg" for index in (2, 1, 7, 6, 5, 4, 3, 0)]


def test_order_stays_random_for_a_dataset_with_columns(workspace, worker):
    random_order = list_pending_names(workspace.open_drafting_session())
    assert list_pending_names(start_session(workspace)) == random_order != sorted(random_order)


def test_displayed_image_is_drafted_first(workspace, worker):
    session = workspace.open_drafting_session()
    last_entry = session.corrections.list_pending()[-1]
    session.leases.acquire_lease(last_entry, "tab", "ana")
    session.draft_loop.run_step()
    assert [entry for entry in session.corrections.entries if entry.drafts] == [last_entry]


def test_retrain_uses_checked_captions_and_keeps_every_edit(workspace, worker):
    session = start_session(workspace)
    for index in range(4):
        save_caption(session, f"{index}.jpg", f"caption {index}")
    with pytest.raises(cutline.CutlineError, match="Review 1 more"):
        session.draft_loop.request_retrain()
    save_caption(session, "4.jpg")
    changes = Replacement("draft", "sketch").plan_changes([find_entry(session, "5.jpg")])
    session.corrections.apply_changes(changes, "ana")
    session.draft_loop.request_retrain()
    run_until_idle(session)

    [arguments] = worker.list_calls("train_model")
    checked = [*(f"caption {index}" for index in range(4)), "first draft of 4.jpg"]
    assert sorted(row["captions"] for row in arguments["rows"]) == [[]] * 3 + [[c] for c in checked]
    assert all("side" in row["columns"] for row in arguments["rows"])
    expected = [*checked, "first sketch of 5.jpg", *(f"retrained draft of {n}.jpg" for n in "67")]
    assert [entry.text for entry in session.corrections.entries] == expected

    worker.calls.clear()
    assert [entry.text for entry in start_session(workspace).corrections.entries] == expected
    assert not worker.list_calls("draft_captions")


def test_only_changed_images_and_corrupt_records_are_drafted_again(workspace, worker):
    start_session(workspace)
    write_random_image(workspace.data / "3.jpg", seed=99)
    [path] = workspace.directory.glob("answers-drafts/*/drafts.jsonl")
    path.write_text(path.read_text().replace('"first draft of 5.jpg"', "{"))
    worker.calls.clear()
    start_session(workspace)
    rows = [row for call in worker.list_calls("draft_captions") for row in call["rows"]]
    assert sorted(row["path"][-5:] for row in rows) == ["3.jpg", "5.jpg"]


def test_failures_are_reported_and_can_be_retried(workspace, worker):
    worker.failures = {"draft_captions": "No network.", "train_model": "Out of memory."}
    session = workspace.open_drafting_session()
    with session.draft_loop as loop:
        wait_until(lambda: loop.get_status().error == "Drafting stopped. No network.")
        for index in range(5):
            save_caption(session, f"{index}.jpg", "written without a draft")
        del worker.failures["draft_captions"]
        loop.request_retrain()
        wait_until(lambda: find_entry(session, "7.jpg").text == "first draft of 7.jpg")
        assert loop.get_status().error.endswith("the drafts are unchanged. Out of memory.")


def test_worker_process_reports_errors_and_restarts_after_a_crash(tmp_path):
    process = WorkerProcess({}, tmp_path / "worker.log")
    with pytest.raises(cutline.CutlineError, match=r"process ended.*worker\.log"):
        process.call("no_such_method")
    assert "no_such_method" in (tmp_path / "worker.log").read_text()
    with pytest.raises(cutline.CutlineError, match="absent"):
        process.call("draft_captions", model=str(tmp_path / "absent"), rows=[])
    process.stop()


def test_representatives_cover_the_uncaptioned_clusters_by_size():
    labels = np.repeat(range(5), [1, 10, 30, 20, 15])  # the first is an outlier
    noise = np.random.default_rng(0).normal(0, 0.01, (len(labels), 16))
    embeddings = (np.eye(16)[labels] + noise).astype(np.float32)
    assert labels[select_representatives(embeddings, [20], 4)].tolist() == [3, 4, 1, 0]
    assert sorted(select_representatives(embeddings, [0], 100)) == list(range(1, len(labels)))
