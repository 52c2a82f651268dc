"""The runner behind ``dev.py models``. The recipes themselves need clones, and stay outside."""

import sys

import pytest

from recipes import page
from recipes.__main__ import main, run
from recipes.recipe import ROOT, Clone, Recipe
from recipes.table import RECIPES


def test_each_recipe_has_a_check_and_each_check_a_recipe():
    checks = {path.stem for path in (ROOT / "recipes" / "checks").glob("[!_]*.py")}
    assert {recipe.check for recipe in RECIPES} == checks


def test_the_page_is_what_the_table_makes():
    assert page.PAGE.read_text("utf-8") == page.text(), "run `python -m recipes.page`"


def test_a_recipes_commands_come_in_order():
    recipe = Recipe(
        name="Net",
        checked="it",
        clones=(Clone("owner/net", tag="v2", renamed_to="net2"), Clone("owner/library")),
        subfolder="src",
        packages="tqdm",
        preparation=("make data",),
        settings="fast",
    )
    assert [clone.command for clone in recipe.clones] == [
        "git clone --branch v2 https://github.com/owner/net net2",
        "git clone https://github.com/owner/library",
    ]
    assert recipe.commands == [
        "cd net2/src",
        "pip install tqdm",
        "make data",
        "DEFORM_COMPAT=fast python your_script.py",
    ]


def test_no_recipe_edits_a_clone_for_a_cause_that_we_remove():
    editing = {
        recipe.name
        for recipe in RECIPES
        for line in recipe.commands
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
    # The recipe exits before its last command, which would look for a check.
    steps = ("cat file > $RECIPE_ROWS", "rm file", ending, "exit")
    recipe = Recipe("Project", checked="it", clones=(Clone("owner/Project"),), preparation=steps)
    rows = run(recipe, tmp_path)
    assert [row.split()[0] for row in rows] == (["ok"] if ending == "true" else ["ok", "FAILED"])
    assert (tmp_path / "Project" / "file").exists()
