"""Write the pages in `docs/reference/` from the command line, the API and the recipe schema."""

import ast
import dataclasses
import functools
import inspect
import itertools
import re
import textwrap
import tomllib
import types
import typing
from collections.abc import Mapping
from pathlib import Path

import typer.main

import cutline
from cutline.cli.app import app
from cutline.training.config import Recipe, format_toml_value
from cutline.utils.serialization import list_serialized_fields

REFERENCE_DIRECTORY = Path(__file__).with_name("reference")
NOTICE = "<!-- Generated from the code by `python3 dev.py docs`. -->"
JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", Path: "string"}
DOCSTRING_SECTIONS = ("Args", "Attributes", "Returns", "Raises")


def list_commands(group=None, prefix=""):
    """Yield the full name and the Click object of each command."""
    for name, command in (group or typer.main.get_command(app)).commands.items():
        if hasattr(command, "commands"):
            yield from list_commands(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


def get_api_function(command_name):
    return functools.reduce(getattr, command_name.split(), cutline)


def resolve_alias(annotation):
    return annotation.__value__ if isinstance(annotation, typing.TypeAliasType) else annotation


def list_json_keys(annotation, prefix=""):
    """Yield the dotted key of each serialized field under `annotation`, with its dataclass."""
    annotation = resolve_alias(annotation)
    if not dataclasses.is_dataclass(annotation):
        for argument in typing.get_args(annotation):
            yield from list_json_keys(argument, prefix)
        return
    for field in list_serialized_fields(annotation):
        yield prefix + field.key, annotation
        yield from list_json_keys(field.annotation, f"{prefix}{field.key}.")


def format_json_type(annotation):
    annotation = resolve_alias(annotation)
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if dataclasses.is_dataclass(annotation):
        return f"[{annotation.__name__}](#{annotation.__name__.lower()})"
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(format_json_type, arguments))
    if origin is typing.Literal:
        return " or ".join(f'`"{value}"`' for value in arguments)
    if origin is not None:
        container = "map" if issubclass(origin, Mapping) else "array"
        return f"{container} of {format_json_type(arguments[container == 'map'])}"
    return "null" if annotation is type(None) else JSON_TYPES.get(annotation, "any")


def read_field_docstrings(dataclass_type):
    body = ast.parse(inspect.getsource(dataclass_type)).body[0].body
    return {
        field.target.id: following.value.value
        for field, following in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr)
    }


def format_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    cells = ([" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def format_docstring(docstring):
    """Convert the sections of a Google-style docstring to Markdown lists."""
    summary, *sections = re.split(rf"^({'|'.join(DOCSTRING_SECTIONS)}):\n", docstring, flags=re.M)
    parts = [summary.strip()]
    for title, body in itertools.batched(sections, 2):
        body = textwrap.dedent(body).strip()
        entries = [body] if title == "Returns" else re.split(r"\n(?=\S)", body)
        bullets = (re.sub(r"^(\w+):", r"`\1`:", " ".join(entry.split())) for entry in entries)
        parts += [f"**{title}**", "\n".join(f"- {bullet}" for bullet in bullets)]
    return "\n\n".join(parts)


def format_signature(name, function):
    """Take the annotations from the source, where type aliases still have their names."""
    definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    arguments = definition.args
    nodes = [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs]
    declarations = {node.arg: ast.unparse(node) for node in nodes}
    lines = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind == parameter.KEYWORD_ONLY and "*" not in lines:
            lines.append("*")
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        lines.append(declarations[parameter.name] + default)
    body = "".join(f"\n    {line}," for line in lines if line != "self")
    return (
        f"```text\n{name}({body}{'\n' if body else ''}) -> {ast.unparse(definition.returns)}\n```"
    )


def list_option_names(option):
    if option.param_type_name == "argument":
        return [option.metavar or option.name.upper()]
    return option.opts + option.secondary_opts


def format_options(options):
    rows = []
    for option in options:
        has_default = option.default not in (None, (), []) and not isinstance(option.default, bool)
        default = "required" if option.required else f"`{option.default}`" if has_default else ""
        names = ", ".join(f"`{name}`" for name in list_option_names(option))
        rows.append([names, default, option.help or ""])
    return format_table(["Option", "Default", "Description"], rows)


def render_cli_page():
    yield "# Command-line reference"
    yield "`cutline --quiet COMMAND` hides progress, and `cutline --version` prints the version."
    reading_names = {field.name for field in dataclasses.fields(cutline.Reading)}
    commands = dict(list_commands())
    for name, command in commands.items():
        arguments = [option for option in command.params if option.param_type_name == "argument"]
        usage = " ".join([name, *(list_option_names(argument)[0] for argument in arguments)])
        options = [option for option in command.params if option.name not in reading_names]
        yield f"## cutline {name}"
        yield f"`cutline {usage}`: {inspect.cleandoc(command.help)}"
        yield format_options(options)
        if len(options) < len(command.params):
            yield "It also takes the [dataset options](#dataset-options)."
    yield "## Dataset options"
    yield format_options(
        option for option in commands["train"].params if option.name in reading_names
    )


def list_public_members(module):
    for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
        if inspect.ismodule(member := getattr(module, name)):
            yield from list_public_members(member)
        elif callable(member):
            yield f"{module.__name__}.{name}", member


def render_class(public_class):
    yield format_docstring(inspect.getdoc(public_class))
    docstrings = read_field_docstrings(public_class)
    if rows := [[f"`{name}`", text] for name, text in docstrings.items() if name[0] != "_"]:
        yield format_table(["Attribute", "Description"], rows)
    for name, method in vars(public_class).items():
        if inspect.isfunction(method) and "Args:" in (method.__doc__ or ""):
            yield format_signature(f"{public_class.__name__}.{name}", method)
            yield format_docstring(inspect.getdoc(method))


def render_api_page():
    yield "# Python API reference"
    yield "A function's result has the attributes of its command's [JSON output](json.md)."
    for name, member in list_public_members(cutline):
        yield f"## {name}"
        if inspect.isclass(member):
            yield from render_class(member)
        else:
            yield format_signature(name, member)
            yield format_docstring(inspect.getdoc(member))


def render_json_page():
    yield "# JSON output reference"
    yield "`--json` prints one object on standard output. A map's keys are strings."
    results = {
        name: inspect.signature(get_api_function(name)).return_annotation
        for name, command in list_commands()
        if any("--json" in option.opts for option in command.params)
    }
    rows = [[f"`{name}`", format_json_type(result)] for name, result in results.items()]
    yield format_table(["Command", "Prints"], rows)
    result_types = (owner for result in results.values() for _, owner in list_json_keys(result))
    for result_type in dict.fromkeys(result_types):
        docstrings = read_field_docstrings(result_type)
        rows = [
            [f"`{field.key}`", format_json_type(field.annotation), docstrings.get(field.name, "")]
            for field in list_serialized_fields(result_type)
        ]
        yield f"## {result_type.__name__}"
        yield format_table(["Key", "Type", "Description"], rows)


def render_recipe_page():
    yield "# Recipe key reference"
    yield (
        "The values are the default [recipe](../recipes.md)'s for the largest datasets. "
        "`cutline recipes compact` also prints its overrides for smaller ones."
    )
    defaults = tomllib.loads(cutline.recipe_text("default"))
    for section, section_field in Recipe.model_fields.items():
        fields = section_field.annotation.model_fields
        rows = [
            [f"`{key}`", f"`{format_toml_value(value)}`", fields[key].description]
            for key, value in defaults[section].items()
        ]
        yield f"## {section}"
        yield format_table(["Key", "Default", "Description"], rows)


def render_pages():
    renderers = {
        "cli.md": render_cli_page,
        "api.md": render_api_page,
        "json.md": render_json_page,
        "recipe-keys.md": render_recipe_page,
    }
    return {name: "\n\n".join([NOTICE, *render()]) + "\n" for name, render in renderers.items()}


if __name__ == "__main__":
    REFERENCE_DIRECTORY.mkdir(exist_ok=True)
    for page_name, page_text in render_pages().items():
        (REFERENCE_DIRECTORY / page_name).write_text(page_text, "utf-8", newline="\n")
