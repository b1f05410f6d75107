"""pycocoevalcap's tokenization: Penn Treebank rules, lowercased, with punctuation removed.

pycocoevalcap treats a Chinese sentence as one token. Here each character is a token, and
Chinese punctuation is removed.
"""

import functools
import re
import unicodedata

from cutline.tokenization.scripts import LazyTranslationTable, is_unspaced

_REMOVED_PUNCTUATION = frozenset("'' ' `` ` \" . ? ! , : - -- ... ;".split())
_BRACKETS = str.maketrans(
    {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
)
_CHARACTER_REPLACEMENTS = {
    **dict.fromkeys("’\x92", "'"),
    **dict.fromkeys("‘‛\x91‹›", "`"),
    **dict.fromkeys("“”\x93\x94«»", '"'),
    **dict.fromkeys("‐‑", "-"),
    **dict.fromkeys("€¤₠\x80", " $ "),
    "£": " # ",
    "¢": " cents ",
    "\xad": "",
    "¼": " 1/4 ",
    "½": " 1/2 ",
    "¾": " 3/4 ",
    "⅓": " 1/3 ",
    "⅔": " 2/3 ",
}
# Each of these symbols and punctuation marks is a token. pycocoevalcap removes those that are in no
# pattern here, including every emoji above U+FFFF.
_SYMBOL_TOKEN = re.compile(
    "[\xa1-\xf7\u037e\u0387\u0589\u05be-\u05c6\u05f3-\u0603\u0606-\u060c\u061b\u061e\u061f\u066a"
    "\u066d\u06d4\u0700-\u070d\u07f6-\u07f8\u0964\u0965\u1fbd\u2016\u2017\u201a\u201e-\u2023"
    "\u2030-\u2038\u203b\u203e-\u2042\u2044\u20a4\u2100-\u214f\u2155-\u215e\u2190-\u2bff\u3012"
    "\uff04\uff0b\uff1c-\uff1e\uff3e\uff40\uff5c\uff5e\uffe0\uffe1\uffe5\uffe6]"
)
_SYMBOL_IN_WORD = re.compile(
    "[\u02c2-\u02ff\u0375\u0384\u0385\u03f6\u055a-\u055f\u058a\u06dd\u06de\u06e9\u06fd\u06fe\u070f]"
)
_SCRIPT_NUMBER = re.compile("[⁺⁻₊₋]?(?:[⁰¹²³⁴-⁹]+|[₀-₉]+)|[⁺-⁾₊-₎]")
_ARABIC_NUMBER_SEPARATORS = "\u066b\u066c"
_SEPARATOR_OUTSIDE_NUMBER = re.compile(
    rf"(?<!\d)[{_ARABIC_NUMBER_SEPARATORS}]|[{_ARABIC_NUMBER_SEPARATORS}](?!\d)"
)
_HTML_ENTITIES = {
    "&amp;": "&",
    "&lt;": " < ",
    "&gt;": " > ",
    "&quot;": '"',
    "&apos;": "'",
    "&nbsp;": " ",
}
_ASSIMILATIONS = frozenset("cannot gonna wanna gotta lemme gimme".split())

# These keep their period in any case. Those of the next set are also words, so need a capital.
_ABBREVIATIONS = frozenset(
    """jan feb mar apr jun jul aug sep sept oct nov dec mon tue tues wed thu thurs fri ala ariz
    calif colo conn ct dak fla ga ind kan kans ky md mich minn mo mont neb nev okla penn tenn va
    vt wis wisc wyo inc co cos corp pty ptys pte ptes ltd plc rt bancorp dept bhd assn univ intl
    sys tel est ext sq jr sr bros ed.d ph.d blvd rd esq etc al seq bldg mr mrs ms dr drs prof
    profs sen sens rep reps atty attys lt col gen messrs gov govs adm rev maj sgt cpl pvt capt
    st ste ave pres lieut hon brig cmdr comdr pfc spc supt supts det mt ft adj adv asst assoc ens
    insp mlle mme msgr sfc invt elec natl mfg mtg vs alex wm jos cie a.k.a cf treas ph""".split()
)
_CAPITAL_ABBREVIATIONS = frozenset("az ark del ill la mass miss ore pa tex wash".split())
_SENTENCE_STARTS = (
    "A|About|According|Additionally|After|An|As|At|But|Earlier|He|Her|Here|However|If|In|It|Last|"
    "Many|More|Now|Once|One|Other|Our|She|Since|So|Some|Such|That|The|Their|Then|There|These|"
    "They|This|We|What|When|While|Yet|You"
)

# After _NON_ASCII_TRANSLATION, a non-ASCII character inside a word is a letter, a combining mark
# or a part of a number. A mark counts as a letter, except in a hyphenated word.
_LETTER = rf"[^\x00-@\[-`{{-\x7f\d{_ARABIC_NUMBER_SEPARATORS}]"
_ALPHANUMERIC = rf"[^\x00-/:-@\[-`{{-\x7f{_ARABIC_NUMBER_SEPARATORS}]"
_WORD = rf"{_LETTER}{_ALPHANUMERIC}*(?:[.!?]{_LETTER}{_ALPHANUMERIC}*)*"
_WORD_PART = r"(?:[dDoOlL]['`][^\W_])?[^\W_]+"
_ACRONYM = r"[A-Za-z](?:\.[A-Za-z])+"
_COMPOUND = rf"[A-Za-z0-9][A-Za-z0-9.,]*(?:-(?:{_ACRONYM}\.|[A-Za-z0-9]+))+"
_CLITIC = r"'(?i:[msd]|re|ve|ll)"
_MID_SENTENCE_PERIOD = r"(?:\.(?=[,;:]))?"
_URL_CHARACTER = r"[^\"<>|()]"

# The longest match wins, and the first rule wins a tie. Group 1, if present, is the token.
_RULES = (
    r"</?[A-Za-z!?][\w:.-]*/?>",
    r"(?i:-[lr][rsc]b-)",
    rf"({_WORD}){_CLITIC}",
    r"([A-Za-z]*[A-MO-Za-mo-z])(?i:n['`]t)",
    _WORD + _MID_SENTENCE_PERIOD,
    r"(?i:'n'|'n\b|'em|'[2-9]0s|'till?|'cause|cont'd\.?|(?:dunkin|somethin|ol|[ldj])'"
    r"|nor'easter|c'mon|e'er|s'mores|ev'ry|li'l|nat'l)",
    rf"[A-HJ-XZn]['`]{_LETTER}{{2,}}",
    rf"{_LETTER}+[aeiouyAEIOUY]['`][aeiouA-Z]{_LETTER}*",
    rf"([yY]'){_LETTER}",
    r"('[tT])(?i:is|was)",
    rf"(?i:https?://){_URL_CHARACTER}+[^\"<>|.!?(){{}},-]",
    rf"(?i:www\.(?:[\w-]+\.)+[a-z]{{2,4}}|(?:[a-z]+\.)+(?:com|net|org|edu))/{_URL_CHARACTER}+\w",
    r"(?i:www\.(?:[\w-]+\.)+[a-z]{2,4})",
    r"[A-Za-z0-9][^\"<>|(){}]{0,64}@(?:[^\"<>|(){}.]+\.)*[^\"<>|(){}.]+",
    rf"@[A-Za-z_]\w*|#{_LETTER}+",
    rf"({_CLITIC}|(?i:n['`]t))(?:[^A-Za-z]|$)",
    r"\d{1,2}[-/]\d{1,2}[-/]\d{2,4}",
    rf"[-+]?(?:\d*(?:[.:,{_ARABIC_NUMBER_SEPARATORS}]\d+)+|\d+)",
    r"(?:\d{1,4}-)?\d{1,4}/\d{1,4}",
    r"[A-Za-z0-9]+(?:-[A-Za-z]+){0,2}(?:\\?/[A-Za-z0-9]+(?:-[A-Za-z]+){0,2}){1,2}",
    r"[A-Z]*\$|(?i:c\+\+|[cf]#)",
    rf"{_ACRONYM}\.|[A-Za-z]\.",
    r"('\d\d)$",
    _COMPOUND + _MID_SENTENCE_PERIOD,
    rf"{_WORD_PART}(?:[-_]{_WORD_PART})*{_MID_SENTENCE_PERIOD}",
    r"[A-Z]+(?:[+&][A-Z]+)+" + _MID_SENTENCE_PERIOD,
    r"([<>]?[:;=][-o*']?[()DPdpO\\{@|\[\]])(?:[^A-Za-z0-9]|$)",
    r"-+|\.{3,}|[?!]+|\*+|_+|#+|@+|<<|>>|''|``|.",
)
_WORD_WITH_PERIOD = re.compile(r"[A-Za-z]+(?:\.[A-Za-z]+)*?\.")
_TOKEN_WITH_SPACE = re.compile(
    r"(?<![\w.,:/-])(?:\d{1,4} \d{1,4}/\d{1,4}|(?i:(?:nos?|figs?|ca|art|pp|op|prop)\.)(?= ?\d))"
)
_SENTENCE_FINAL_INITIAL = re.compile(rf"(?<![\w.])([A-Za-z])\.(?=\s*$|\s+(?:{_SENTENCE_STARTS})\s)")


def tokenize(caption: str) -> str:
    """The tokens of `caption`, joined by single spaces."""
    if not caption.isascii():
        caption = unicodedata.normalize("NFC", caption).translate(_NON_ASCII_TRANSLATION)
        caption = _SCRIPT_NUMBER.sub(r" \g<0> ", _SEPARATOR_OUTSIDE_NUMBER.sub(" ", caption))
    if "&" in caption:
        for entity, character in _HTML_ENTITIES.items():
            caption = caption.replace(entity, character)
    if _has_letter_with_period(caption):
        caption = _SENTENCE_FINAL_INITIAL.sub(r"\1", caption)
    tokens: list[str] = []
    start = 0
    for match in _TOKEN_WITH_SPACE.finditer(caption) if _has_digit(caption) else ():
        tokens += map(_tokenize_chunk, caption[start : match.start()].split())
        tokens.append(match[0].lower().replace(" ", "\xa0"))
        start = match.end()
    tokens += map(_tokenize_chunk, caption[start:].split())
    return " ".join(filter(None, tokens))


_has_digit = re.compile(r"\d").search
_has_letter_with_period = re.compile(r"\.(?<!\w\w\.)").search


@functools.lru_cache(1 << 17)
def _tokenize_chunk(chunk: str) -> str:
    """The space-joined tokens of `chunk`, which contains no whitespace."""
    word = chunk[:-1] if chunk[-1] in ".," and not _match_abbreviation(chunk, 0) else chunk
    tokens = [word] if word.isalpha() and len(word) > 1 else _scan_tokens(chunk)
    words = (token.lower() for token in tokens if token not in _REMOVED_PUNCTUATION)
    return " ".join(
        f"{token[:3]} {token[3:]}" if token in _ASSIMILATIONS else token for token in words
    )


def _scan_tokens(chunk: str) -> list[str]:
    tokens, start = [], 0
    while start < len(chunk):
        matches = [match for rule in _compile_rules() if (match := rule.match(chunk, start))]
        longest = max(matches, key=re.Match.end)
        token = longest[longest.lastindex or 0]
        abbreviation = _match_abbreviation(chunk, start)
        if start + len(abbreviation) >= longest.end():
            token = abbreviation
        start += len(token)
        if len(token) > 1 and not token.strip("." if token[0] == "." else "-"):
            token = token if token.startswith("-----") else "..."
        tokens.append(token.translate(_BRACKETS) if len(token) == 1 or token[-1] in "()" else token)
    return [token.replace("`", "'") if len(token) == 3 else token for token in tokens]


def _match_abbreviation(chunk: str, start: int) -> str:
    match = _WORD_WITH_PERIOD.match(chunk, start)
    if match is None:
        return ""
    word = "ph.d" if chunk[start:].lower().startswith("ph.d.") else match[0][:-1].lower()
    is_abbreviation = word in _ABBREVIATIONS or (
        word in _CAPITAL_ABBREVIATIONS and chunk[start].isupper()
    )
    return chunk[start : start + len(word) + 1] if is_abbreviation else ""


@functools.cache
def _compile_rules() -> list[re.Pattern[str]]:
    return [re.compile(rule) for rule in _RULES]


def _translate_character(character: str) -> str:
    if character.isascii() or character in _CHARACTER_REPLACEMENTS:
        return _CHARACTER_REPLACEMENTS.get(character, character)
    category = unicodedata.category(character)
    if category == "Me" or "VARIATION SELECTOR" in unicodedata.name(character, ""):
        return " "  # the marks that turn a character into an emoji
    if category[0] in "LM" or category == "Nd" or character == "〇":
        return f" {character} " if is_unspaced(character) else character
    if (
        _SYMBOL_IN_WORD.match(character)
        or _SCRIPT_NUMBER.match(character)
        or character in _ARABIC_NUMBER_SEPARATORS
    ):
        return character
    return f" {character} " if _SYMBOL_TOKEN.match(character) else " "


_NON_ASCII_TRANSLATION = LazyTranslationTable(_translate_character)
