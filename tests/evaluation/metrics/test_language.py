import pytest

from cutline.evaluation.metrics.language import is_probably_english
from cutline.evaluation.metrics.ptb_tokenizer import tokenize


@pytest.mark.parametrize(
    ("captions", "expected"),
    [
        (["Two dogs are running on the beach.", "Children watched a parade."], True),
        (["Norvik Women Tan Leather Boots", "Zelmo X200 Men's Grey Running Shoes"], True),
        (["sunset, long_hair, outdoors", "t-shirt, smiling"], True),
        (["1984", "42"], True),
        (["Deux chiens courent sur la plage.", "Une femme porte un chapeau jaune."], False),
        (["Norvik Damen Lederstiefel braun", "Zelmo Herren Laufschuhe grau"], False),
        (["Een hond is aan het zwemmen.", "Het meisje is buiten aan het spelen."], False),
        (["Собака бежит по пляжу.", "一只猫"], False),
    ],
)
def test_is_probably_english(captions, expected):
    assert is_probably_english(list(map(tokenize, captions))) == expected
