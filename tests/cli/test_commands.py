import dataclasses
import functools
import inspect
import json
import re

import pytest
import typer.main
from support import run_cli

import cutline
from cutline.cli.app import app
from cutline.cli.spelling import CommandLineSpelling
from cutline.utils.cache_directory import get_cache_path

COMMANDS = {
    f"{name} {subcommand_name}".strip(): subcommand
    for name, command in typer.main.get_command(app).commands.items()
    for subcommand_name, subcommand in getattr(command, "commands", {"": command}).items()
}


def list_imported_modules(*arguments):
    process = run_cli(*arguments, python=["-X", "importtime"])
    assert process.returncode == 0, process.stderr[-2000:]
    return {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}


def test_commands_import_only_what_they_need(model, deck):
    assert not list_imported_modules("--help") & {"numpy", "torch", "PIL"}
    assert "torch" not in list_imported_modules("evaluate", model, deck, "--device", "cpu")


@pytest.mark.parametrize("name", sorted(COMMANDS.keys() - {"cache", "recipes"}))
def test_options_have_the_names_and_defaults_of_the_api(name):
    parameters = inspect.signature(functools.reduce(getattr, name.split(), cutline)).parameters
    reading_names = {field.name for field in dataclasses.fields(cutline.Reading)}
    for option in COMMANDS[name].params:
        assert option.help, option.name
        assert option.name in {*parameters, *reading_names, "as_json"}
        if option.name in parameters and not (option.required or option.multiple):
            expected = parameters[option.name].default
            assert expected in (option.default, str(option.default)), option.name


@pytest.mark.parametrize(
    ("command", "name", "value", "expected"),
    [
        ("train", "overwrite", True, "--overwrite"),
        ("train", "from_model", ..., "--from"),
        ("train", "settings", {"epochs": 4, "rate": 0.1}, "--set epochs=4 --set rate=0.1"),
        ("train", "sheet", "New stock", "--sheet 'New stock'"),
        ("train", "data", ..., "DATA"),
        ("train", "training.epochs", 0, "training.epochs=0"),
        ("caption", "top_k", 0, "--top-k 0"),
        ("audit", "fit", False, "--no-fit"),
    ],
)
def test_parameter_is_spelled_as_its_flag(command, name, value, expected):
    spelling = CommandLineSpelling({option.name: option for option in COMMANDS[command].params})
    assert spelling.format_parameter(name, value) == expected


def test_caption_then_score(model, deck, tmp_path):
    output, options = tmp_path / "é out.csv", ["-m", model, "--split", "test"]
    process = run_cli("caption", deck, *options, "-o", output, "--json")
    expected = cutline.caption(deck, model, split="test").captions
    assert json.loads(process.stdout)["captions"] == list(map(dataclasses.asdict, expected))
    assert "Pass --overwrite" in run_cli("caption", deck, *options, "-o", output).stderr
    arguments = ["score", output, deck, *options, "--facts", "type", "--by", "style"]
    result = json.loads(run_cli(*arguments, "--json").stdout)
    assert " ".join(result["scores"]) == "bleu_1 bleu_2 bleu_3 bleu_4 meteor rouge_l cider"
    assert f"{result['facts']['type']:.4f}" in run_cli(*arguments, "--against", output).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "nothing", "-o", "model"], "nothing does not exist"),
        (["train", ".", "-o", "model", "--set", "epoch=1"], "training.epochs"),
        (["caption", "a.jpg", "-m", "model"], "not a Cutline model"),
        (["score", "p.json", "."], "no images"),
        (["audit", ".", "-o", "out", "--blank", "back.jpg"], "back.jpg: the file is missing"),
        (["recipes", "none"], "neither a file nor a recipe"),
    ],
)
def test_invalid_input_prints_one_error_line(tmp_path, arguments, message):
    process = run_cli(*arguments, cwd=tmp_path)
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (1, "", 1)
    assert message in process.stderr
    assert not list(tmp_path.iterdir())


def test_recipes_lists_the_default_recipe():
    assert "default" in json.loads(run_cli("recipes", "--json").stdout)["recipes"]


def test_cache_clear_removes_entries(empty_cache):
    get_cache_path("tables", "entry").write_bytes(b"12345")
    assert cutline.cache().bytes == 5
    assert json.loads(run_cli("cache", "clear", "--json").stdout)["bytes"] == 0


@pytest.mark.slow
def test_demo_finds_the_planted_faults_and_captions_held_out_cards(default_encoder, tmp_path):
    result = json.loads(run_cli("demo", "--json", cwd=tmp_path).stdout)
    assert (result["found"]["blank"], result["found"]["duplicate"]) == (5, 6)
    assert result["exactly_right"] >= 20
    page = tmp_path / result["page"]
    links = re.findall('href="(.+?)"', page.read_text("utf-8"))
    assert [(page.parent / link).is_file() for link in links] == [True] * 4
