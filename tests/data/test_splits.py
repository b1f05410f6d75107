"""Split assignment, leakage grouping and the choice of evaluation images."""

from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cutline import CutlineError, Dataset, Reading
from cutline.data.dataset import Sample
from cutline.data.images import hash_image_file
from cutline.data.splits import (
    assign_splits,
    compute_leakage_groups,
    exclude_fitted_samples,
    find_connected_components,
    link_by_caption,
    parse_ratios,
    select_evaluation_samples,
)


def create_keys(count):
    return [f"picture {index}" for index in range(count)]


@given(st.integers(3, 400), st.integers(0, 99))
def test_split_sizes_are_within_tolerance(count, seed):
    sizes = Counter(assign_splits(create_keys(count), seed=seed))
    assert sizes["train"] >= 1
    for name in ("validation", "test"):
        assert max(1, 0.08 * count - 1) <= sizes[name] <= 0.12 * count + 1


@given(st.lists(st.integers(0, 30), min_size=1, max_size=200))
def test_group_stays_in_one_split(groups):
    splits = assign_splits(create_keys(len(groups)), groups)
    assert len(set(zip(groups, splits, strict=True))) == len(set(groups))


def test_splits_depend_on_the_seed_and_not_on_order():
    expected = assign_splits(create_keys(300))
    assert assign_splits(create_keys(300)[::-1])[::-1] == expected
    assert assign_splits(create_keys(300), seed=1) != expected


def test_new_images_do_not_move_existing_images():
    assert assign_splits(create_keys(3000))[:2000] == assign_splits(create_keys(2000))


def test_each_stratum_is_split_and_small_strata_are_merged():
    strata = ["big"] * 100 + ["mid"] * 20 + [f"small {index // 2}" for index in range(30)]
    splits = assign_splits(create_keys(150), strata=strata)
    assert Counter(splits[:100]) == {"train": 80, "validation": 10, "test": 10}
    assert Counter(splits[100:120]) == {"train": 16, "validation": 2, "test": 2}
    assert Counter(splits[120:]) == {"train": 24, "validation": 3, "test": 3}


def test_fixed_split_applies_to_its_group_and_previous_splits_override_it():
    splits = assign_splits(
        list("abcd"),
        [0, 0, 1, 2],
        fixed_splits=["test", None, "train", "train"],
        previous_splits={"d": "validation"},
    )
    assert splits == ["test", "test", "train", "validation"]


def test_groups_larger_than_the_target_size_leave_no_split_empty():
    keys, groups = [f"key{index}" for index in range(60)], [index // 20 for index in range(60)]
    for seed in range(5):
        assert set(assign_splits(keys, groups, seed=seed)) == {"train", "validation", "test"}


@pytest.mark.parametrize("ratios", ["70/20/10", "70%, 20%, 10%", [70, 20, 10]])
def test_parse_ratios(ratios):
    assert parse_ratios(ratios) == (70, 20, 10)


@pytest.mark.parametrize("ratios", ["80/20", "a/b/c", "0/0/0", "90/20/-10", "inf/1/1"])
def test_invalid_ratios_are_an_error(ratios):
    with pytest.raises(CutlineError, match=f"ratios='{ratios}' must be three numbers"):
        parse_ratios(ratios)


def test_links_are_transitive():
    assert find_connected_components(5, [(3, 4), (1, 4)]) == [0, 1, 2, 1, 1]


def test_rare_captions_are_linked_and_class_labels_are_not():
    def find_links(captions):
        return link_by_caption([Sample("", Path(), (caption,)) for caption in captions])

    assert find_links(["Mew, 50 HP", "Onix", "mew 50 HP.", "Abra"]) == [(0, 2)]
    assert find_links(["cat", "dog"] * 10) == []


def test_leakage_groups_join_keys_rows_captions_and_extra_links():
    keys, rows, captions = "aabcdefgh", "012234567", "ABCDEEFGH"
    samples = [
        Sample("", Path(), (caption,), source_locations=(row,))
        for row, caption in zip(rows, captions, strict=True)
    ]
    assert compute_leakage_groups(samples, keys, [(6, 7)]) == [0, 0, 2, 2, 4, 4, 6, 6, 8]


def create_dataset(directory, splits):
    """Create the samples 'a', 'b' and so on. Their files are hashed but never decoded."""
    samples = []
    for name, split in zip("abc", splits, strict=False):
        (path := directory / name).write_text(name)
        samples.append(Sample(name, path, ("A dog",), split=split))
    return Dataset(directory, tuple(samples))


@pytest.mark.parametrize(
    ("splits", "recorded_split", "options", "expected"),
    [
        (["train", "test"], "test", {}, ("test", "b")),
        ([None, None], "test", {}, ("test", "a")),
        ([None, None], "train", {}, ("all", "ab")),
        (["train", "validation"], "", {"default_split": "validation"}, ("validation", "b")),
        (["train", "validation"], "", {"fallback_split": "train"}, ("train", "a")),
    ],
)
def test_default_evaluation_split(tmp_path, splits, recorded_split, options, expected):
    dataset = create_dataset(tmp_path, splits)
    hashes = {recorded_split: {hash_image_file(tmp_path / "a")}}
    model = SimpleNamespace(get_split_hashes=lambda split: hashes.get(split, set()))
    name, samples = select_evaluation_samples(dataset, None, model, Reading(), **options)
    assert (name, "".join(sample.name for sample in samples)) == expected


@pytest.mark.parametrize(("splits", "split"), [(["train", "validation"], None), ([None], "test")])
def test_missing_evaluation_split_is_an_error(tmp_path, splits, split):
    with pytest.raises(CutlineError, match="has no 'test' split"):
        select_evaluation_samples(create_dataset(tmp_path, splits), split, None, Reading())


def test_fitted_samples_are_excluded_unless_their_split_is_requested(tmp_path):
    samples = list(create_dataset(tmp_path, [None, None]).items)
    hashes = {hash_image_file(tmp_path / "a")}
    assert exclude_fitted_samples(samples, hashes, None, Reading()) == (
        samples[1:],
        ["Excluded, as the model trained on them (1): a."],
    )
    assert exclude_fitted_samples(samples, hashes, "train", Reading()) == (
        samples,
        ["The model trained on 1 of these images: a."],
    )
    with pytest.raises(CutlineError, match=r"none is held out.*split='train'"):
        exclude_fitted_samples(samples[:1], hashes, None, Reading())
