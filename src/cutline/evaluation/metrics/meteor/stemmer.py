"""The Snowball English (Porter2) stemmer as of 2014, which METEOR 1.5 uses.

Stemming libraries now follow Snowball 3, whose stems differ ('university', 'organic', 'added'),
and a score must not change with a library's version.
"""

import re

_EXCEPTIONS = {
    "skis": "ski",
    "skies": "sky",
    "dying": "die",
    "lying": "lie",
    "tying": "tie",
    "idly": "idl",
    "gently": "gentl",
    "ugly": "ugli",
    "early": "earli",
    "only": "onli",
    "singly": "singl",
    **{word: word for word in "sky news howe atlas cosmos bias andes".split()},
}
_INVARIANT_AFTER_STEP_1A = frozenset(
    "inning outing canning herring earring proceed exceed succeed".split()
)


def parse_suffix_rules(text: str) -> list[tuple[str, str]]:
    """Parse space-separated rules: `suffix>replacement`, or `suffix` to delete it."""
    return [rule.partition(">")[::2] for rule in text.split()]


# The suffix rules of steps 2, 3 and 4, each with a search for its longest matching suffix.
_STEPS = [
    (re.compile(f"(?:{'|'.join(dict(rules))})$").search, dict(rules))
    for rules in map(
        parse_suffix_rules,
        (
            """tional>tion enci>ence anci>ance abli>able entli>ent izer>ize ization>ize
            ational>ate ation>ate ator>ate alism>al aliti>al alli>al fulness>ful ousli>ous
            ousness>ous iveness>ive iviti>ive biliti>ble bli>ble ogi>og fulli>ful lessli>less li""",
            "tional>tion ational>ate alize>al icate>ic iciti>ic ical>ic ful ness ative",
            "al ance ence er ic able ible ant ement ment ent ism ate iti ous ive ize ion",
        ),
    )
]
_PRECEDING_LETTERS = {"ogi": "l", "li": "cdeghkmnrt", "ion": "st"}

_match_r1_prefix = re.compile(r"gener|commun|arsen|.*?[aeiouy][^aeiouy]|.*").match
_match_r2_prefix = re.compile(r".*?[aeiouy][^aeiouy]|.*").match
_find_vowel = re.compile(r"[aeiouy]").search
_find_short_syllable = re.compile(r"(?:[^aeiouy][aeiouy][^aeiouywxY]|^[aeiouy][^aeiouy])$").search
_find_verb_suffix = re.compile(r"(?:eed|ed|ing)(?:ly)?$").search
_CONSONANT_Y = re.compile(r"(^|[aeiouy])y")


def stem_word(word: str) -> str:
    """`r1` and `r2` are the start indices of the regions R1 and R2 of the Snowball algorithm."""
    if len(word) < 3 or word in _EXCEPTIONS:
        return _EXCEPTIONS.get(word, word)
    word = word.removeprefix("'")
    if "y" in word:
        word = _CONSONANT_Y.sub(r"\1Y", word)
    r1 = _get_match_end(_match_r1_prefix(word))
    r2 = _get_match_end(_match_r2_prefix(word, r1))
    word = _remove_plural_suffix(word)
    if word in _INVARIANT_AFTER_STEP_1A:
        return word
    word = _remove_verb_suffix(word, r1)
    if len(word) > 2 and word[-1] in "yY" and not _find_vowel(word[-2]):
        word = word[:-1] + "i"
    for step, (search, rules) in enumerate(_STEPS, 2):
        if match := search(word):
            start, suffix = match.start(), match[0]
            region_start = r2 if step == 4 or suffix == "ative" else r1
            if start >= region_start and word[start - 1] in _PRECEDING_LETTERS.get(suffix, word):
                word = word[:start] + rules[suffix]
    last_index = len(word) - 1
    has_silent_e = word.endswith("e") and last_index >= r1 and not _find_short_syllable(word[:-1])
    if has_silent_e or (last_index >= r2 and word.endswith(("e", "ll"))):
        word = word[:-1]
    return word.replace("Y", "y")


def _get_match_end(match: re.Match[str] | None) -> int:
    return match.end() if match else 0


def _remove_plural_suffix(word: str) -> str:
    if "'" in word:
        word = re.sub(r"'(s'?)?$", "", word)
    if word.endswith("sses"):
        return word[:-2]
    if word.endswith(("ied", "ies")):
        return word[:-2] if len(word) > 4 else word[:-1]
    is_plural = word.endswith("s") and not word.endswith(("us", "ss")) and _find_vowel(word[:-2])
    return word[:-1] if is_plural else word


def _remove_verb_suffix(word: str, region_start: int) -> str:
    if not (match := _find_verb_suffix(word)):
        return word
    base = word[: match.start()]
    if match[0].startswith("eed"):
        return base + "ee" if len(base) >= region_start else word
    if not _find_vowel(base):
        return word
    if base[-1] in "bdfgmnprt" and base.endswith(base[-1] * 2):
        return base[:-1]
    is_short = len(base) == region_start and _find_short_syllable(base)
    return base + "e" if is_short or base.endswith(("at", "bl", "iz")) else base
