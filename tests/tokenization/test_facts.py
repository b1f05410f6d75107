import pytest

from cutline.tokenization.facts import FactChecker

KNOWN_VALUES = [
    "Pikachu",
    "Pikachu V",
    "Mew",
    "Mewtwo",
    "Mr. Mime",
    "Nidoran♀",
    "Nidoran♂",
    "皮卡丘",
    "60",
    "160",
    "4.5",
    "4",
]


@pytest.mark.parametrize(
    ("caption", "cell", "expected"),
    [
        ("A card named PIKACHU.", "Pikachu", True),
        ("Pikachu's card", "Pikachu", True),
        ("A card named Pikachu V.", "Pikachu", False),
        ("A card named Pikachu.", "Pikachu V", False),
        ("A card named Pikachu-V.", "Pikachu V", True),
        ("Mewtwo", "Mew", False),
        ("Mew, Mewtwo or Pikachu", "Mew", False),
        ("Mew and Mewtwo", "Mew; Mewtwo", True),
        ("Mew", "Mew; Mewtwo", False),
        ("mr mime", "Mr. Mime", True),
        ("Nidoran ♂", "Nidoran♀", False),
        ("这是皮卡丘卡", "皮卡丘", True),
        ("160 HP", "60", False),
        ("It has 60.", "60.0", True),
        ("4.5 stars", "4", False),
        ("anything", " ", None),
    ],
)
def test_caption_states_the_cell_value(caption, cell, expected):
    assert FactChecker(KNOWN_VALUES).is_correct(caption, cell) is expected


def test_another_value_is_allowed_if_a_reference_states_it():
    checker, references = FactChecker(KNOWN_VALUES), ["Mewtwo, evolved from Mew"]
    assert checker.is_correct("Mewtwo, from Mew", "Mewtwo", references)
    assert not checker.is_correct("Mewtwo, from Pikachu", "Mewtwo", references)
