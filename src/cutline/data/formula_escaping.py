"""A reversible escape that keeps a spreadsheet from running CSV text as a formula."""

import re

# Apostrophes and quotation marks are part of the prefix: apostrophes make the escape reversible,
# and a spreadsheet strips quotation marks from a table that quotes nothing.
_FORMULA = re.compile(r"""['" ]*[=+\-@\t\r]""")
_NUMBER = re.compile(r"[-+][\d.,]*")


def escape_formula(text: str) -> str:
    return "'" + text if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def unescape_formula(text: str) -> str:
    return text[1:] if text.startswith("'") and escape_formula(text[1:]) == text else text
