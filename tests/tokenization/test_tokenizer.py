"""The subword tokenizer that is trained on captions."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from cutline.tokenization.tokenizer import BOUNDARY_TOKEN_ID, CaptionTokenizer


@pytest.fixture(scope="module")
def tokenizer():
    captions = ["A Pokémon named Évoli, 60 HP.", "一只狗在草地上跑", "A dog runs", "A dog sits"]
    return CaptionTokenizer(CaptionTokenizer.train(captions * 2, 100, 2).to_json())


@given(st.text())
@example("  Évoli\n一只猫 007 <boundary> <0x41> ")
def test_any_text_round_trips(tokenizer, text):
    [ids] = tokenizer.encode([text])
    assert BOUNDARY_TOKEN_ID not in ids
    assert tokenizer.decode(ids) == text


def test_frequent_word_is_one_token(tokenizer):
    [ids] = tokenizer.encode(["A dog runs"])
    assert list(map(tokenizer.get_token, ids)) == [" A", " dog", " runs"]
