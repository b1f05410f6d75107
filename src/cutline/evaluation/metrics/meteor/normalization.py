"""METEOR's text normalization, applied after tokenization. It splits at hyphens and apostrophes."""

import re

_ALREADY_NORMALIZED = re.compile(r"[a-z0-9 ]*")
# METEOR's letters are Latin and Cyrillic. Each character of any other script becomes a token.
_ALPHABET = "A-Za-zÀ-ÖØ-öø-ž\u0400-\u0527\ua640-\ua66e\ua67e-\ua697\u1d00-\u1d7f"
_LETTER = f"[{_ALPHABET}]"
_NON_LETTER = f"[^{_ALPHABET}]"
_SUBSTITUTIONS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (rf"([^{_ALPHABET}0-9\s.'`,-]|\.{{2,}})", r" \1 "),
        (r"(?<!\d),|,(?!\d)", " , "),
        (r"`", "'"),
        (r"''", ' " '),
        (r"--", "-"),
        (r"([\w.])-(\w)", r"\1 \2"),
        (rf"({_NON_LETTER})'({_NON_LETTER})", r"\1 ' \2"),
        (rf"(\W)'({_LETTER})", r"\1 ' \2"),
        (rf"({_LETTER})'({_NON_LETTER})", r"\1 ' \2"),
        (rf"({_LETTER})'({_LETTER})", r"\1 '\2"),
        (r"(\d)'s", r"\1 's"),
    )
]
# Of METEOR's abbreviations, only these can match lowercase text.
_ABBREVIATIONS = ("v", "vs", "rev")


def normalize_line(line: str) -> str:
    if _ALREADY_NORMALIZED.fullmatch(line):
        return line
    line = f" {line} "
    for pattern, replacement in _SUBSTITUTIONS:
        line = pattern.sub(replacement, line)
    words = line.split()
    return " ".join(map(_split_final_period, words, [*words[1:], " "]))


def _split_final_period(word: str, next_word: str) -> str:
    if not word.endswith(".") or not word.strip("."):
        return word
    base = word[:-1]
    if "." in base and any(map(str.isalpha, base)):
        return word.replace(".", "")
    is_page_number = base == "pp" and next_word[0].isdigit()
    return (
        word
        if base in _ABBREVIATIONS or "a" <= next_word[0] <= "z" or is_page_number
        else f"{base} ."
    )
