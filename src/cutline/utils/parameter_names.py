"""Parameters and commands in messages, spelled as the caller spells them.

The default is Python's spelling. The command line installs its own with `set_spelling`.
"""

PARENT_MODEL_LABEL = "the model in --from"
"""A label that checkpoints store with a flag in it. Messages respell it for the caller."""


class Spelling:
    """Python's spelling. A `value` of `...` means that only the name is spelled."""

    def format_parameter(self, name: str, value: object) -> str:
        return name if value is ... else f"{name}={value!r}"

    def format_command(self, name: str) -> str:
        return f"cutline.{name.replace(' ', '.')}()"


_spelling = Spelling()


def set_spelling(spelling: Spelling) -> None:
    global _spelling
    _spelling = spelling


def format_parameter(name: str, value: object = ...) -> str:
    """Spell the Python parameter `name`, with its `value` if one is given.

    `format_parameter("top_k", 0)` is `top_k=0` in Python and `--top-k 0` on the command line.
    """
    return _spelling.format_parameter(name, value)


def format_command(name: str) -> str:
    """`classify train` is `cutline.classify.train()` or `'cutline classify train'`."""
    return _spelling.format_command(name)
