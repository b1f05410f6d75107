import pytest
from review_support import save_caption

import cutline
from cutline import CutlineError


@pytest.fixture
def exported(workspace):
    workspace.write_references()
    session = workspace.open_session("good")
    save_caption(session, "0.jpg", "a hound")
    save_caption(session, "1.jpg")
    workspace.summarize("good", output=workspace.output)
    return workspace


def test_review_replaces_its_own_output(exported):
    save_caption(exported.open_session("good"), "2.jpg")
    assert exported.summarize("good", output=exported.output).output == exported.output
    assert len(exported.read_output()) == 3


@pytest.mark.parametrize("difference", ["edited table", "other answers", "other dataset"])
def test_any_other_output_needs_overwrite(exported, difference):
    if difference == "edited table":
        table = exported.output / "metadata.jsonl"
        table.write_text(table.read_text().replace("a hound", "a hound, edited"))
    elif difference == "other answers":
        exported.answers.unlink()
        save_caption(exported.open_session("good"), "2.jpg")
    else:
        exported.data = exported.data.rename(exported.directory / "other")
    with pytest.raises(CutlineError, match="already exists"):
        exported.summarize("good", output=exported.output)
    assert exported.summarize("good", output=exported.output, overwrite=True).output


def test_machine_captions_are_marked_and_are_never_references(exported):
    exported.summarize("good", output=exported.output, include_drafts=True)
    exported.summarize("good", output=exported.output)  # a resumed review keeps the choice
    sources = [source for _, source in exported.read_output().values()]
    assert sources == ["human", "confirmed", *["machine"] * 6]
    captions = [sample.captions for sample in cutline.read_dataset(exported.output).items]
    assert captions == [("a hound",), ("a cat in a wood",), *[()] * 6]


def test_sources_survive_a_review_of_the_export(exported):
    exported.data, exported.output = exported.output, exported.directory / "second"
    exported.answers = exported.directory / "second.jsonl"
    save_caption(exported.open_session(), "1.jpg")
    exported.summarize(output=exported.output)
    assert [source for _, source in exported.read_output().values()] == ["human", "confirmed"]


def test_unchecked_draft_is_not_listed_beside_a_human_caption(workspace):
    workspace.open_session("good").exporter.export_dataset(include_drafts=True)
    assert workspace.read_output()["0.jpg"] == ("a dog in a field", "human")


def test_result_names_no_output_that_was_not_written(workspace):
    workspace.write_references()
    workspace.answers.touch()
    workspace.output.mkdir()
    assert workspace.summarize("good", output=workspace.output).output is None
