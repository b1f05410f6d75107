"""Shortens a caption into alt text for screen readers."""

import re
import textwrap

from cutline.inference.text_constraints import CLAUSE_END, cut_at_sentence

MAX_ALT_TEXT_LENGTH = 125

# A screen reader already announces an image, so such a preamble is redundant.
_THE_IMAGE = r"(?:this|the|an?) (?:image|picture|photo(?:graph)?)"
_PREAMBLE = re.compile(
    rf"^(?:in {_THE_IMAGE},? (?:(?:we|i|you) (?:can )?see |there (?:is|are) )?"
    rf"|(?:this is )?{_THE_IMAGE} (?:of|shows|depicts|features|contains|displays|captures|is of) )",
    re.IGNORECASE,
)
_MIN_CLAUSE_LENGTH = 50


def format_alt_text(caption: str) -> str:
    """Remove a preamble, and truncate at the last sentence, clause or word that fits."""
    text = " ".join(caption.split())
    if (stripped := _PREAMBLE.sub("", text)) != text:
        text = stripped[:1].upper() + stripped[1:]
    if len(text) <= MAX_ALT_TEXT_LENGTH:
        return text
    if sentences := cut_at_sentence(text, lambda start: len(start) <= MAX_ALT_TEXT_LENGTH):
        return sentences
    ends = [match.start() for match in CLAUSE_END.finditer(text)]
    if valid_ends := [end for end in ends if _MIN_CLAUSE_LENGTH <= end < MAX_ALT_TEXT_LENGTH]:
        return text[: valid_ends[-1]].rstrip(",;: ") + "."
    return textwrap.wrap(text, MAX_ALT_TEXT_LENGTH - 1)[0] + "…"
