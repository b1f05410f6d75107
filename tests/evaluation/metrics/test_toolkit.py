"""Parity with pycocoevalcap, whose tokenizer and METEOR require Java."""

import json
import random
import shutil

import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.meteor.meteor import Meteor
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

import cutline
from cutline.evaluation.metrics.ptb_tokenizer import tokenize

needs_java = pytest.mark.skipif(not shutil.which("java"), reason="no Java")

WORDS = """a a the the of in on is are and with dog dogs puppy man men guy person people child
children kid runs running ran sits sitting seated large big little small next to near close
in front before top couple two university universe organic organ adding add t-shirt man's
isn't u.s. st. 1/2 3.5 (red) photo picture better good well playing plays beautiful
قطة قطط، कुत्ता। собака mèo đỏ 🐶 ☀""".split()

TOKENIZER_EDGE_CASES = [
    "already tokenized : it is n't a man 's -lrb- red -RRB- -lsb- t-shirt -rsb-",
    "A man's dog, isn't it? They're 5,000.50 ($3.50) [ok] {x} \"quoted\" 'single' dogs' bone",
    "a t-shirt and/or 1/2 3-4 10-year-old mid-air--really - yes ... no.. etc. Mr. Smith U.S. flag",
    "cannot gonna 'tis don't can't y'all o'clock rock'n'roll '90s 1990's ma'am he'd I'M goin' li'l",
    "www.example.com a@example.com #1 #tag @user 50% a&b AT&T &amp; <b>bold</b> a+b *star* a_b ~",
    "café “curly” ‘single’ it’s — dash – en … ¼ £5 €5 5¢ 70° ™",
    "dog.cat dog,cat No. 5 12:30 3:00pm 1.5x 4x4 .5 -5 5'6\" !! :) w/ w/o tv. inc. in. Wash.",
    "a- -b a--b 1-a a-b/c 1,2 1,a a.b.c 3.5-inch 1/2-inch 1 1/2 12/25/2010 c++ a!b a;b dog., cat",
]


def tokenize_with_java(captions):
    tokens = PTBTokenizer().tokenize(
        {index: [{"caption": caption}] for index, caption in enumerate(captions)}
    )
    return [tokens[index][0] for index in range(len(captions))]


@pytest.fixture(scope="module")
def corpus():
    rng = random.Random(0)

    def create_sentence(max_length):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, max_length)))

    max_lengths = [14] * 400 + [90] * 5
    references = [
        [create_sentence(max_length) for _ in range(rng.randint(1, 4))]
        for max_length in max_lengths
    ]
    captions = [create_sentence(max_length) for max_length in max_lengths]
    captions[:3] = references[0][0], "", "zebra"
    hypothesis_tokens = {index: [tokenize(caption)] for index, caption in enumerate(captions)}
    reference_tokens = {index: list(map(tokenize, texts)) for index, texts in enumerate(references)}
    return cutline.score(captions, references), (reference_tokens, hypothesis_tokens)


def assert_scores_equal(result, name, corpus_score, sentence_scores):
    assert result.scores[name] == pytest.approx(corpus_score, abs=1e-9)
    assert [row.scores[name] for row in result.per_picture] == pytest.approx(
        list(sentence_scores), abs=1e-9
    )


def test_bleu_rouge_and_cider(corpus):
    result, tokens = corpus
    for order, pair in enumerate(zip(*Bleu(4).compute_score(*tokens), strict=True), 1):
        assert_scores_equal(result, f"bleu_{order}", *pair)
    assert_scores_equal(result, "rouge_l", *Rouge().compute_score(*tokens))
    assert_scores_equal(result, "cider", *Cider().compute_score(*tokens))


@needs_java
def test_meteor(corpus):
    result, tokens = corpus
    assert_scores_equal(result, "meteor", *Meteor().compute_score(*tokens))


def create_multilingual_captions():
    rng = random.Random(0)
    words = """dog isn't 3.5 قطة مُحَمَّد ٣٫٥ ١٢ می\u200cرود कुत्ता लाल-पीला १२ নদী собака σκύλος
    כלב 강아지 đỏ m² 10⁻³ ₹500""".split()
    symbols = [*"،؛؟۔।॥.,!?…٪¿¡·•°™„()-🐶☀⭐", "❤️", "👩\u200d👧", "👍🏽", "🇫🇷", "1️⃣", "🤷\u200d♀️"]
    return [
        "".join(
            rng.choice(words) + rng.choice(["{} ", " {} ", " {}", "{}"]).format(rng.choice(symbols))
            for _ in range(4)
        )
        for _ in range(500)
    ]


@needs_java
def test_tokenizer_edge_cases():
    captions = TOKENIZER_EDGE_CASES + create_multilingual_captions()
    assert list(map(tokenize, captions)) == tokenize_with_java(captions)


@needs_java
def test_tokenizer_on_real_captions(real_data_directory):
    sources = (
        real_data_directory / "flickr8k",
        real_data_directory / "coco-scoring" / "references.json",
    )
    samples = [sample for source in sources for sample in cutline.read_dataset(source).items]
    captions = [caption for sample in samples for caption in sample.captions]
    assert list(map(tokenize, captions)) == tokenize_with_java(captions)


def test_pycocoevalcap_example_scores(real_data_directory):
    directory = real_data_directory / "coco-scoring"
    result = cutline.score(directory / "predictions.json", directory / "references.json")
    assert result.scores == pytest.approx(
        json.loads((directory / "expected.json").read_text()), abs=1e-9
    )
