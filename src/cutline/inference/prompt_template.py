"""A prompt with placeholders, such as `{brand}`, for the values in an image's row."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

MAX_VALUE_LENGTH = 1000
"""Characters. A prompt quotes only the start of a longer cell."""

# A name has a letter, and no quotation mark, colon or comma, so that JSON is no placeholder.
_NAME = r" *(?=[^{}]*[^\W\d_])\w[^{}\"':,;|<>=\n]*"
_PLACEHOLDER = re.compile(rf"\{{(?P<escaped>\{{{_NAME}\}})\}}|\{{(?P<column>{_NAME})\}}")


@dataclass(frozen=True)
class PromptTemplate:
    """`{{brand}}` is the literal text `{brand}`. All other braces are literal as they are."""

    text: str

    @property
    def columns(self) -> tuple[str, ...]:
        names = (match["column"] for match in _PLACEHOLDER.finditer(self.text))
        return tuple(dict.fromkeys(name.strip() for name in names if name))

    def fill(self, values: Mapping[str, str]) -> str:
        """Replace the placeholders in one pass, so that braces in a value stay text."""

        def get_text(match: re.Match[str]) -> str:
            return match["escaped"] or values.get(match["column"].strip(), "")[:MAX_VALUE_LENGTH]

        return _PLACEHOLDER.sub(get_text, self.text)


def map_groups[T](keys: Sequence[Hashable], process: Callable[[list[int]], Sequence[T]]) -> list[T]:
    """Process the indices that share a key as one batch. Return the results by index."""
    groups: dict[Hashable, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    results = dict(
        pair for indices in groups.values() for pair in zip(indices, process(indices), strict=True)
    )
    return [results[index] for index in range(len(keys))]
