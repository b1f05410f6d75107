"""Spells Python parameter names as flags in the messages of the running command."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from typer.core import TyperCommand

from cutline.utils.parameter_names import Spelling, set_spelling


class CommandLineSpelling(Spelling):
    """Looks flags up by parameter name, so a command's parameters are named as the API's are."""

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        self._parameters = parameters

    def format_parameter(self, name: str, value: object) -> str:
        if (parameter := self._parameters.get(name)) is None:  # such as a recipe key
            return super().format_parameter(name, value)
        is_option = parameter.param_type_name == "option"
        flag: str = parameter.opts[0] if is_option else (parameter.metavar or name).strip("[.]")
        if value is ... or value is True:
            return flag
        if value is False or value is None:
            return str(next(iter(parameter.secondary_opts), f"no {flag}"))
        if isinstance(value, Mapping):
            value = [f"{key}={setting}" for key, setting in value.items()]
        values = value if isinstance(value, list | tuple) else [value]
        return " ".join(f"{flag} {shlex.quote(str(element))}" for element in values)

    def format_command(self, name: str) -> str:
        return f"'cutline {name}'"


class FlagSpellingCommand(TyperCommand):
    """A command that installs its spelling before it runs."""

    def invoke(self, ctx: Any) -> Any:
        # A message may refer to another command's flag. The running command's take precedence.
        parameters = [*_iterate_parameters(ctx.find_root().command), *self.params]
        set_spelling(CommandLineSpelling({parameter.name: parameter for parameter in parameters}))
        return super().invoke(ctx)


def _iterate_parameters(command: Any) -> Iterator[Any]:
    yield from command.params
    for subcommand in getattr(command, "commands", {}).values():
        yield from _iterate_parameters(subcommand)
