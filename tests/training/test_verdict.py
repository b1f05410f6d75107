from dataclasses import replace
from pathlib import Path

import pytest

from cutline.data.dataset import Sample
from cutline.inference.model import Caption
from cutline.training.assessment.verdict import HeldOutCaptions
from cutline.training.trainer import FitSummary

REFERENCES = [f"a {noun} lies near some {noun}s outside" for noun in "abcdefghijklmnopqrstuvwx"[1:]]
WRONG = REFERENCES[1:] + REFERENCES[:1]
HALF_RIGHT = REFERENCES[:12] + WRONG[12:]


def create_verdict(captions, truncated=False, **changes):
    held_out = HeldOutCaptions(
        "compact",
        [Sample(f"{index}.jpg", Path(), (text,)) for index, text in enumerate(REFERENCES)],
        [Caption(text, 0.5, truncated) for text in captions],
        untrained_captions=WRONG,
        nearest_captions=WRONG,
        fit=FitSummary(validation_loss=1.0, shuffled_loss=2.0),
    )
    return replace(held_out, **changes).verdict


def test_usable_model():
    verdict = create_verdict(REFERENCES, nearest_captions=HALF_RIGHT)
    assert verdict.usable
    assert verdict.score == pytest.approx(10)
    assert verdict.nearest_score == pytest.approx(10 * 12 / 23, abs=0.1)
    assert verdict.untrained_score < 0.1
    assert [sample.caption for sample in verdict.samples] == REFERENCES[:3]


def test_a_difference_within_the_noise_is_not_a_fault():
    verdict = create_verdict([WRONG[0], *REFERENCES[1:]], nearest_captions=REFERENCES)
    assert verdict.usable
    assert "no better than" in verdict.reasons[0]


@pytest.mark.parametrize(
    ("captions", "changes", "expected"),
    [
        ([f"{text} outside" for text in REFERENCES], {}, "100% of its captions repeat"),
        (REFERENCES, {"fit": FitSummary(looping_fraction=0.41)}, "41% of its captions repeat"),
        (REFERENCES, {"truncated": True}, "never end"),
        (REFERENCES, {"fit": FitSummary(validation_loss=1, shuffled_loss=1)}, "ignores them"),
        (REFERENCES[:1] * 23, {}, "only 1 distinct caption."),
        (HALF_RIGHT, {"nearest_captions": REFERENCES}, "of the nearest training image"),
        (HALF_RIGHT, {"untrained_captions": REFERENCES}, "of the untrained model"),
        (WRONG, {}, "suit other images"),
    ],
)
def test_unusable_model(captions, changes, expected):
    verdict = create_verdict(captions, **changes)
    assert not verdict.usable
    assert expected in verdict.reasons[0]
