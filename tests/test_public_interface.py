"""Every released name, flag, recipe key and JSON key still exists, and is documented.

`released_interface.json` lists those of release 0.1.0. Add to it at a release. Removing an entry
needs an upgrade step in the changelog.
"""

import dataclasses
import inspect
import json
import pydoc
import re
import tomllib
from pathlib import Path

import pytest
from generate_reference import (
    REFERENCE_DIRECTORY,
    get_api_function,
    list_commands,
    list_json_keys,
    render_pages,
)

import cutline

RELEASED = json.loads(Path(__file__).with_name("released_interface.json").read_bytes())
COMMANDS = dict(list_commands())


def list_flags(command):
    names = (name for option in command.params for name in option.opts + option.secondary_opts)
    return {name for name in names if name.startswith("-")}


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_command_keeps_its_flags_parameters_and_json_keys(name):
    expected = {kind: text.split() for kind, text in RELEASED["commands"][name].items()}
    signature = inspect.signature(get_api_function(name))
    json_keys = {key for key, _ in list_json_keys(signature.return_annotation)}
    assert set(expected["flags"]) <= list_flags(COMMANDS[name])
    assert list(signature.parameters)[: len(expected["positional"])] == expected["positional"]
    assert set(expected["parameters"]) <= set(signature.parameters)
    assert set(expected["json_keys"]) <= json_keys


def test_recipes_keep_their_keys():
    recipe = tomllib.loads(cutline.recipe_text("default"))
    keys = {f"{section}.{key}" for section in recipe for key in map(str, recipe[section])}
    assert set(RELEASED["recipe_keys"].split()) <= keys


def test_package_exports_its_released_names():
    assert set(RELEASED["names"].split()) <= set(cutline.__all__)
    reading_fields = [field.name for field in dataclasses.fields(cutline.Reading)]
    expected_fields = RELEASED["reading"].split()
    assert reading_fields[: len(expected_fields)] == expected_fields


def test_help_lists_every_function_and_class():
    help_text = pydoc.plain(pydoc.render_doc(cutline))
    for name in set(cutline.__all__) - {"classify", "complexity", "__version__"}:
        assert callable(getattr(cutline, name)), f"a subpackage hides cutline.{name}"
        assert f" {name}(" in help_text


@pytest.mark.parametrize("name", COMMANDS)
def test_api_function_declares_and_documents_every_parameter(name):
    function = get_api_function(name)
    for parameter in inspect.signature(function).parameters.values():
        assert parameter.kind != parameter.VAR_KEYWORD
        assert f"{parameter.name}:" in function.__doc__


def test_only_the_command_line_spells_a_flag():
    flags = set().union(*map(list_flags, COMMANDS.values()))
    root = Path(cutline.__file__).parent
    violations = [
        f"{path.relative_to(root)}: {flag}"
        for path in root.rglob("*.py")
        if path.parent != root / "cli" and path.name != "parameter_names.py"
        for flag in re.findall(r"--[a-z][a-z-]+", path.read_text("utf-8"))
        if flag in flags
    ]
    assert violations == []


def test_reference_pages_match_the_code():
    for name, text in render_pages().items():
        assert (REFERENCE_DIRECTORY / name).read_text("utf-8") == text, "Run python3 dev.py docs."
