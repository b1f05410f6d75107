"""Conversion between the HTML of a product description and the plain text of a caption."""

import html
import re
from html.parser import HTMLParser
from typing import Any

_BLOCK_TAGS = frozenset("p div br li ul ol tr td th h1 h2 h3 h4 h5 h6 blockquote".split())
_HIDDEN_TAGS = frozenset({"script", "style"})


class _TextExtractor(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.chunks: list[str] = []
        self._is_hidden = False

    def handle_starttag(self, tag: str, attrs: Any) -> None:
        self.handle_endtag(tag)
        self._is_hidden = tag in _HIDDEN_TAGS

    def handle_endtag(self, tag: str) -> None:
        self._is_hidden = False
        if tag in _BLOCK_TAGS:
            self.chunks.append("\n")

    def handle_data(self, data: str) -> None:
        if not self._is_hidden:
            self.chunks.append(data)


def convert_html_to_text(markup: str) -> str:
    if "<" not in markup and "&" not in markup:
        return markup
    extractor = _TextExtractor()
    extractor.feed(markup)
    extractor.close()
    lines = (" ".join(line.split()) for line in re.split("[\r\n]", "".join(extractor.chunks)))
    return "\n".join(filter(None, lines))


def convert_text_to_html(text: str) -> str:
    return html.escape(text, quote=False)
