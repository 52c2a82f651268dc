"""The runner behind ``dev.py models``. The recipes themselves need clones, and stay outside."""

import sys

import pytest

from recipes import manual
from recipes.__main__ import main, run


def test_each_recipe_has_a_check_and_each_check_a_recipe():
    checks = {path.stem for path in (manual.ROOT / "recipes" / "checks").glob("[!_]*.py")}
    assert {recipe.check for recipe in manual.recipes()} == checks
    commands = {recipe.name: recipe.commands for recipe in manual.recipes()}["FCOS"]
    first_words = [line.split()[0][:6] for line in commands.splitlines()]
    assert first_words == ["cd", "pip", "DEFORM", "sed", "sed", "DEFORM"]


@pytest.mark.parametrize(
    ("name", "words"), [("SMOKE", "fast,extensions,cuda_as=cpu"), ("BasicSR", "fast,extensions")]
)
def test_only_a_row_that_adds_a_word_gets_it(name, words):
    commands = {recipe.name: recipe.commands for recipe in manual.recipes()}[name]
    assert commands.splitlines()[-1] == f"DEFORM_COMPAT={words} python your_script.py"


def test_no_recipe_edits_a_clone_for_a_cause_that_we_remove():
    editing = {
        recipe.name
        for recipe in manual.recipes()
        for line in recipe.commands.splitlines()
        if line.startswith(("sed ", "echo "))
    }
    assert editing == {"FCOS"}  # Its edits are for changes in torch itself.


def test_a_missing_clone_is_a_row(tmp_path, capsys):
    (tmp_path / "Mask2Former").mkdir()
    assert main([str(tmp_path), "Mask2Former"]) == 0
    assert f"skipped {tmp_path / 'detectron2'} is missing" in capsys.readouterr().out


@pytest.mark.parametrize("arguments", [["absent"], [".", "Unknown"]])
def test_bad_arguments(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)


@pytest.mark.skipif(sys.platform == "win32", reason="recipes need a POSIX shell")
@pytest.mark.parametrize("ending", ["true", "false\necho on >> $RECIPE_ROWS"])
def test_a_recipe_edits_a_copy_and_stops_at_a_failure(tmp_path, ending):
    (tmp_path / "Project").mkdir()
    (tmp_path / "Project" / "file").write_text("ok")
    commands = f"cd Project\ncat file > $RECIPE_ROWS\nrm file\n{ending}"
    rows = run(manual.Recipe("Project", commands), tmp_path)
    assert [row.split()[0] for row in rows] == (["ok"] if ending == "true" else ["ok", "FAILED"])
    assert (tmp_path / "Project" / "file").exists()
