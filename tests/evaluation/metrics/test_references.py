import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cutline import CutlineError, References
from cutline.evaluation.metrics import references as references_module
from cutline.evaluation.metrics.meteor import tables
from cutline.evaluation.metrics.meteor.stemmer import stem_word
from cutline.evaluation.metrics.ptb_tokenizer import tokenize

REFERENCES = [["A dog runs on the grass.", "A puppy is running."], ["Two men sit."], ["A red car."]]


@pytest.fixture(scope="module")
def references():
    return References(REFERENCES)


def test_scores_do_not_depend_on_batching(references, monkeypatch):
    captions, image_indices = (
        ["a dog running", "a red car", "men are sitting", "a dog"],
        [0, 2, 1, 0],
    )
    unbatched = [
        references.score([caption], [index])
        for caption, index in zip(captions, image_indices, strict=True)
    ]
    for batch_limit in (10**6, 20):
        monkeypatch.setattr(references_module, "_MAX_TOKEN_PAIRS_PER_BATCH", batch_limit)
        for name, values in references.score(captions, image_indices).items():
            assert values == pytest.approx([row[name][0] for row in unbatched])


@given(st.text(), st.text("ab .,'-/@1é狗\n"))
def test_any_text_gets_scores_in_range(text, other_text):
    scores = References([[text], [other_text], ["x y"]]).score([other_text, text, other_text])
    for name, values in scores.items():
        assert np.all((values >= 0) & (values <= (10 if name == "cider" else 1) + 1e-9))


def test_cider_of_one_image_requires_external_frequencies(references):
    with pytest.raises(CutlineError, match="two or more"):
        References(REFERENCES[:1]).score(["a dog runs"])
    cider = References(REFERENCES[:1], references.frequencies).score(["a dog runs"])["cider"]
    assert cider == references.score(["a dog runs"], [0])["cider"] > 1


def test_tokenization_of_non_latin_scripts():
    """Like the COCO toolkit, it keeps the danda and the inverted question mark."""
    assert tokenize("一只狗，在跑。") == "一 只 狗 在 跑"
    assert tokenize("कुत्ता दौड़ता है।") == "कुत्ता दौड़ता है ।"
    assert tokenize("¿Un CAFE\u0301?\nОдин, «два»") == "¿ un café один два"


def test_stems_match_snowball_2014():
    words = "university organic adding generously dying skies hopping cried"
    assert " ".join(map(stem_word, words.split())) == "univers organ ad generous die sky hop cri"


def test_corrupt_meteor_index_is_detected(tmp_path, references):
    references.score(["a"], [0])
    for file in tables.get_cache_path("tables", tables._CACHE_ENTRY).iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    assert tables._read_tables(tmp_path)
    with (tmp_path / "paraphrases.items.npy").open("r+b") as file:
        file.seek(5000)
        file.write(b"damage")
    assert tables._read_tables(tmp_path) is None


def test_caption_over_the_word_limit_is_rejected(references):
    with pytest.raises(CutlineError, match="over 2,000 words"):
        references.score(["a " * 2001], [0])
