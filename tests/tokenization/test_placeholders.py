import pytest
from hypothesis import given
from hypothesis import strategies as st

from cutline.tokenization.copy_vocabulary import CopyVocabulary
from cutline.tokenization.placeholders import RowPlaceholders
from cutline.tokenization.tokenizer import CaptionTokenizer

ROW = {"Brand": "Red Tape", "gender": "Men", "colour": "red", "size": "5", "people": "Ana; Luis"}


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("Red Tape Men's Red Shoe", "{brand} {gender}'s {colour:title} Shoe"),
        ("Women in RED TAPE, size 5.5 or 5.", "Women in {brand:upper}, size 5.5 or {size}."),
        ("Luis and Ana, bored.", "{people#2} and {people#1}, bored."),
        ("一双Red Tape的鞋", "一双{brand}的鞋"),
    ],
)
def test_values_become_placeholders_and_are_restored(caption, expected):
    placeholders = RowPlaceholders(list(ROW), ROW)
    assert placeholders.insert(caption) == expected
    assert placeholders.fill(expected) == caption


@given(st.lists(st.text("ab{}\\$.1é 鞋", min_size=1, max_size=6), min_size=2, max_size=2))
def test_any_value_is_copied_exactly(values):
    first, second = (f"x{' '.join(value.split())}x" for value in values)
    placeholders = RowPlaceholders(["a", "b"], {"a": first, "b": second})
    assert placeholders.fill("{b}, by {a}.") == f"{second}, by {first}."


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{brand} {gender}  Shoes", "Men Shoes"),
        ("{brand}'s shoes for {gender}", "Shoes for Men"),
        ("A shoe by {brand}.", "A shoe."),
        ("A {brand} shoe ({brand}) for {gender}", "A shoe for Men"),
        ("Taken in {brand} in 1950.", "Taken in 1950."),
        ("{brand} - Shoes, {brand}, {gender}", "Shoes, Men"),
        ("{other} stays", "{other} stays"),
    ],
)
def test_empty_cell_leaves_no_gap(template, expected):
    assert RowPlaceholders(["brand", "gender"], {"gender": "Men"}).fill(template) == expected


def test_ocr_word_is_not_copied_from_inside_a_placeholder():
    tokenizer = CaptionTokenizer.train(["with hp"], 50, 1).with_whole_tokens(["{hp}"])
    vocabulary = CopyVocabulary(tokenizer, ["HP"]).with_placeholders(
        RowPlaceholders(["hp"], {"hp": "60"})
    )
    [token_ids] = vocabulary.encode(["with 60 hp"])
    assert token_ids[1] == tokenizer.get_token_id(" {hp}")
    assert vocabulary.decode(token_ids) == "with 60 hp"
