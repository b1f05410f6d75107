"""Word splitting, and tokens that copy OCR words."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cutline.tokenization.copy_vocabulary import CopyVocabulary, remove_copyable_words, split_words
from cutline.tokenization.tokenizer import CaptionTokenizer

TOKENIZER = CaptionTokenizer.train(["A jar of honey, for 20."] * 3, 100, 1)
TEXT = st.text("aAbß İé日本1 2-'.\n🍯\u0301", max_size=20)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("SuperNova HP60", "Super Nova HP 60"),
        ("XRay's ÉCLAIR", "X Ray ' s ÉCLAIR"),
        ("3.5kg 蜂蜜 мёд", "3 . 5 kg 蜂 蜜 мёд"),
        ("cafe\u0301 हिन्दी", "cafe\u0301 हिन्दी"),
    ],
)
def test_split_words(text, words):
    assert split_words(text) == words.split()


@given(TEXT, TEXT)
def test_any_caption_round_trips(caption, ocr_text):
    assert "".join(split_words(ocr_text)) == "".join(ocr_text.split())
    for words in (split_words(ocr_text), split_words(ocr_text + caption)):
        vocabulary = CopyVocabulary(TOKENIZER, words)
        assert vocabulary.decode(vocabulary.encode([caption])[0]) == caption


@pytest.mark.parametrize("word", ["Zorvik", "ZORVIK", "zorvik", "(Zorvik", "190"])
def test_each_variant_of_an_ocr_word_is_one_token(word):
    [ids] = CopyVocabulary(TOKENIZER, ["ZORVIK", "1900"]).encode([f"A jar of {word}"])
    [prefix_ids] = TOKENIZER.encode(["A jar of" + " (" * word.startswith("(")])
    assert ids[:-1] == prefix_ids
    assert ids[-1] >= len(TOKENIZER)


def test_equal_strings_share_one_token_id():
    ids = CopyVocabulary(TOKENIZER, ["Zorvik", "HONEY", "zorvik"]).variant_token_ids
    assert ids[0, 0] == ids[2, 1]
    assert ids[1, 2] == TOKENIZER.token_ids[" honey"]


def test_rare_ocr_words_are_removed_from_tokenizer_training():
    names = [f"Name{letter}" for letter in "abcdefghij"]
    captions = [f"Honey from {name}." for name in names]
    ocr_words = [["HONEY", name] for name in names[:-1]] + [[]]
    assert remove_copyable_words(captions, ocr_words) == ["Honey from."] * 9 + captions[-1:]
