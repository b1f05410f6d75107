import pytest
from review_support import MARKUP

from cutline.reviewing.annotation_queue import get_display_order


def iterate_questions(queue, mode, rater):
    while (index := queue.find_next_index(mode, rater)) is not None:
        question = queue.list_questions(mode)[index]
        yield question, get_display_order(question, rater)


def test_blind_choices_and_ratings_are_attributed_to_the_correct_system(workspace, monkeypatch):
    # METEOR first builds its tables, which takes longer than all the other tests together.
    monkeypatch.setattr("cutline.reviewing.summary.METRICS", ("rouge_l", "cider"))
    queue, winner_positions = workspace.open_session("bad", "good").queue, set()
    for rater in ("first", "second"):
        for question, captions in iterate_questions(queue, "compare", rater):
            winner_positions.add(winner_position := 2 - captions.index(MARKUP))
            queue.record_answer(question, rater, captions, 3 - winner_position)
            queue.record_answer(question, rater, captions, winner_position)  # replaces the first
        for question, captions in iterate_questions(queue, "rate", rater):
            queue.record_answer(question, rater, captions, 1 if captions == [MARKUP] else 5)
    result = workspace.summarize("good", "bad")
    [wins], (bad, good) = result.comparisons.estimates, result.ratings.estimates
    assert winner_positions == {1, 2}
    assert (wins.value, wins.pictures, result.comparisons.answers) == (1, 7, 14)
    assert wins.systems[:1] == good.systems == (str(workspace.directory / "good.jsonl"),)
    assert (good.value, bad.value, result.ratings.rater_agreement) == (5, 1.5, 1)
    assert result.comparisons.metric_agreement["cider"] == 1
    assert result.ratings.metric_agreement["rouge_l"] > 0.9
    assert workspace.summarize("good").other_answers == 14 + 14


def test_each_rater_resumes_with_their_own_history_after_a_rename(workspace):
    queue = workspace.open_session().queue
    question, captions = next(iterate_questions(queue, "rate", "first"))
    queue.record_answer(question, "first", captions, 4)
    name, table = question.image.sample.name, workspace.data / "metadata.jsonl"
    (workspace.data / name).rename(workspace.data / "renamed.jpg")
    table.write_text(table.read_text().replace(name, "renamed.jpg"))
    queue = workspace.open_session().queue
    [index] = queue.list_answered_indices("rate", "first")
    assert queue.list_questions("rate")[index].image.sample.name == "renamed.jpg"
    assert [len(queue.list_pending_indices("rate", rater)) for rater in ("first", "x")] == [7, 8]


def test_answer_about_other_captions_is_rejected(workspace):
    queue = workspace.open_session("good").queue
    with pytest.raises(ValueError, match="captions"):
        queue.record_answer(queue.list_questions("rate")[0], "first", ["another caption"], 3)
    assert not workspace.answers.exists()
