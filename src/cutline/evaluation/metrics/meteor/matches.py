"""METEOR's matchers: all exact, stem, synonym and paraphrase matches of captions and references."""

from dataclasses import dataclass

import numpy as np

from cutline.evaluation.metrics.hash_index import (
    HashIndex,
    Ints,
    Keys,
    combine_keys,
    find_unique,
    hash_words,
)
from cutline.evaluation.metrics.meteor.stemmer import parse_suffix_rules, stem_word
from cutline.evaluation.metrics.meteor.tables import (
    FROM_CAPTION,
    FROM_REFERENCE,
    MAX_PARAPHRASE_LENGTH,
    load_tables,
)
from cutline.evaluation.metrics.ngrams import Ngrams, Pairs, Sentences

EXACT, STEM, SYNONYM, PARAPHRASE, REVERSED_PARAPHRASE = range(5)

# WordNet's detachment rules for nouns, verbs and adjectives. The first to give a known lemma wins.
_SUFFIX_RULES = parse_suffix_rules(
    "s ses>s xes>x zes>z ches>ch shes>sh men>man ies>y es>e es ed>e ed ing>e ing er est er>e est>e"
)
_SUFFIXES = tuple(suffix for suffix, _ in _SUFFIX_RULES)


@dataclass(frozen=True)
class Matches:
    """Candidate matches in METEOR's order: by pair, position in the reference, then match type."""

    pair_indices: Ints
    match_types: Ints
    caption: Ngrams
    reference: Ngrams


class Matcher:
    """The references, indexed by stem, by synset, and by n-gram and image."""

    def __init__(self, references: Sentences, image_indices: Ints) -> None:
        self._references, self._paraphrases = references, load_tables().paraphrases
        self._sentence_keys = references.hash_sentences()
        self._stem_index = HashIndex.build(_hash_stems(references))
        word_ids, synsets = _find_synsets(references)
        self._synset_index = HashIndex.build(synsets, word_ids)
        ngrams = references.extract_ngrams(MAX_PARAPHRASE_LENGTH)
        in_table, phrase_indices = self._paraphrases.locate_keys(ngrams.keys)
        self._is_reference_phrase = np.zeros(len(self._paraphrases.keys), bool)
        self._is_reference_phrase[phrase_indices] = True
        # Only unigrams, and longer n-grams that are in the paraphrase table, can match.
        unigrams = np.arange(len(references.token_ids))
        self._ngrams = ngrams[np.concatenate([unigrams, in_table[in_table >= len(unigrams)]])]
        ngram_images = image_indices[references.sentence_indices[self._ngrams.starts]]
        self._ngram_index = HashIndex.build(combine_keys(self._ngrams.keys, ngram_images))

    def find_matches(self, captions: Sentences, pairs: Pairs) -> Matches:
        ngrams = captions.extract_ngrams(MAX_PARAPHRASE_LENGTH)
        sources, targets, match_types = self._find_relations(captions, find_unique(ngrams.keys))
        caption_ngrams, relations = HashIndex.build(sources).find_values(ngrams.keys)
        caption_indices = captions.sentence_indices[ngrams.starts[caption_ngrams]]
        hits, reference_ngrams = self._ngram_index.find_values(
            combine_keys(targets[relations], pairs.image_indices[caption_indices])
        )
        caption_indices, match_types = caption_indices[hits], match_types[relations[hits]]
        caption, reference = ngrams[caption_ngrams[hits]], self._ngrams[reference_ngrams]
        reference_indices = self._references.sentence_indices[reference.starts]
        pair_indices = pairs.get_pair_indices(caption_indices, reference_indices)

        positions = self._references.positions[reference.starts]
        paraphrase_lengths = np.where(match_types == PARAPHRASE, reference.lengths, 0)
        order = np.lexsort(
            (
                (caption.starts * 8 + caption.lengths) * 8 + reference.lengths,
                ((pair_indices << 24 | positions) * 8 + match_types) * 8 + paraphrase_lengths,
            )
        )
        # Identical sentences get exact matches only.
        differs = (
            captions.hash_sentences()[caption_indices] != self._sentence_keys[reference_indices]
        )
        order = order[(differs | (match_types == EXACT))[order]]
        return Matches(pair_indices[order], match_types[order], caption[order], reference[order])

    def _find_relations(self, captions: Sentences, ngram_keys: Keys) -> tuple[Keys, Keys, Ints]:
        """Which n-grams can match, as (caption key, reference key, match type) arrays."""
        caption_keys, reference_keys = captions.vocabulary_keys, self._references.vocabulary_keys
        relations = {EXACT: (caption_keys, caption_keys)}
        word_ids, synsets = _find_synsets(captions)
        hits, synonym_ids = self._synset_index.find_values(synsets)
        synonym_pairs = find_unique(word_ids[hits] * len(reference_keys) + synonym_ids)
        for match_type, (caption_ids, reference_ids) in (
            (STEM, self._stem_index.find_values(_hash_stems(captions))),
            (SYNONYM, np.divmod(synonym_pairs, len(reference_keys))),
        ):
            sources, targets = caption_keys[caption_ids], reference_keys[reference_ids]
            differs = sources != targets
            relations[match_type] = sources[differs], targets[differs]
        hits, entries = self._paraphrases.find_values(ngram_keys)
        in_references = self._is_reference_phrase[entries >> 2]
        for match_type, direction in (
            (PARAPHRASE, FROM_REFERENCE),
            (REVERSED_PARAPHRASE, FROM_CAPTION),
        ):
            mask = in_references & (entries & direction > 0)
            relations[match_type] = (
                ngram_keys[hits[mask]],
                self._paraphrases.keys[entries[mask] >> 2],
            )
        source_keys, target_keys = zip(*relations.values(), strict=True)
        match_types = np.repeat(list(relations), list(map(len, source_keys)))
        return np.concatenate(source_keys), np.concatenate(target_keys), match_types


def _hash_stems(sentences: Sentences) -> Keys:
    return hash_words(map(stem_word, sentences.vocabulary))


def _find_synsets(sentences: Sentences) -> tuple[Ints, Keys]:
    """The WordNet synsets of each word and its lemma, as (word id, synset) arrays."""
    tables, word_keys = load_tables(), sentences.vocabulary_keys
    irregular_ids, irregular_lemmas = tables.lemmas.find_values(word_keys)
    irregular_id_set = set(irregular_ids.tolist())
    candidates = [
        (word_id, word.removesuffix(suffix) + replacement)
        for word_id, word in enumerate(sentences.vocabulary)
        if word.endswith(_SUFFIXES)
        if len(word) > 2 and not word.endswith("ss") and word_id not in irregular_id_set
        for suffix, replacement in _SUFFIX_RULES
        if word.endswith(suffix)
    ]
    candidate_ids = np.array([word_id for word_id, _ in candidates], np.int64)
    candidate_keys = hash_words(lemma for _, lemma in candidates)
    in_wordnet = np.sort(tables.synsets.locate_keys(candidate_keys)[0])
    regular_ids, first_indices = np.unique(candidate_ids[in_wordnet], return_index=True)
    word_ids = np.concatenate([np.arange(len(word_keys)), irregular_ids, regular_ids])
    keys = np.concatenate([word_keys, irregular_lemmas, candidate_keys[in_wordnet[first_indices]]])
    hits, synsets = tables.synsets.find_values(keys)
    return word_ids[hits], synsets
