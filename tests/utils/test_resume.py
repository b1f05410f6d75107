import json

import pytest

from cutline import CutlineError
from cutline.utils.hashing import hash_value
from cutline.utils.resume import Fingerprint, get_checkpoint_directory, open_resumable_run


def create_fingerprint(epochs, dataset_hash="a"):
    recipe = {"training": {"epochs": epochs, "betas": (0.9, 0.99)}}
    hashes = {"the dataset": dataset_hash, "the recipe": hash_value(recipe)}
    return Fingerprint(hashes, {"the recipe": recipe})


def test_mismatch_names_what_changed():
    stored = json.loads(json.dumps(create_fingerprint(3).serialize()))
    create_fingerprint(3).check(stored)
    with pytest.raises(CutlineError, match=r"resume: training\.epochs changed from 3 to 1\. "):
        create_fingerprint(1).check(stored)
    with pytest.raises(CutlineError, match="resume: the dataset changed"):
        create_fingerprint(3, "b").check(stored)
    with pytest.raises(CutlineError, match="Upgrade Cutline"):
        create_fingerprint(3).check(stored | {"format_version": "2"})


def test_fingerprint_stored_without_parameters_is_accepted():
    stored = {**create_fingerprint(3).hashes, "format_version": "1"}
    create_fingerprint(3).check(stored)
    with pytest.raises(CutlineError, match="resume: the recipe changed"):
        create_fingerprint(1).check(stored)


@pytest.mark.parametrize("resume", [True, False])
def test_checkpoints_survive_a_failure_and_are_removed_on_success(tmp_path, resume):
    output = tmp_path / "model"
    get_checkpoint_directory(output).mkdir()
    with pytest.raises(KeyboardInterrupt), open_resumable_run(output, resume=True):
        raise KeyboardInterrupt
    with open_resumable_run(output, resume) as directory:
        assert directory.exists() == resume
        with pytest.raises(CutlineError, match="Another process"):
            open_resumable_run(output, resume).__enter__()
    assert list(tmp_path.iterdir()) == []
