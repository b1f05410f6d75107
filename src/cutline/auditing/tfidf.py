"""Sparse TF-IDF vectors of captions, with binary term frequency.

scikit-learn's `TfidfVectorizer` is not used. It takes over a second to import, and it adds 1 to
the IDF, which gives weight to the words of a template that every caption shares.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable

from cutline.evaluation.metrics.ptb_tokenizer import tokenize

type SparseVector = dict[str, float]


def compute_tfidf_vectors(texts: Iterable[str]) -> list[SparseVector]:
    """Return a unit vector for each text. It is empty for a text with no words."""
    documents = [dict.fromkeys(tokenize(text).split()) for text in texts]
    document_counts = Counter(itertools.chain.from_iterable(documents))
    idf = {word: math.log((len(documents) + 1) / count) for word, count in document_counts.items()}
    norms = (math.hypot(*map(idf.__getitem__, words)) for words in documents)
    return [
        {word: idf[word] / norm for word in words}
        for words, norm in zip(documents, norms, strict=True)
    ]


def compute_cosine(first: SparseVector, second: SparseVector) -> float:
    return sum(weight * second.get(word, 0) for word, weight in first.items())
