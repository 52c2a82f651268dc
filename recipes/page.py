"""Writes the manual's page of recipes from table.py: python -m recipes.page."""

from __future__ import annotations

from recipes.recipe import ROOT, Recipe
from recipes.table import RECIPES

PAGE = ROOT / "docs" / "reference" / "recipes.md"
_OPENING = """\
<!-- `python -m recipes.page` writes this page from recipes/table.py. Edit that file. -->

# Recipes for real projects

Each recipe gets a project's deformable layers running without their extension. Type its commands
where deform_compat is installed, with your own script in place of `your_script.py`.

If that script asks for CUDA and you have no GPU, add `cuda_as=cpu` to the list of settings, as in
`DEFORM_COMPAT=fast,extensions,cuda_as=cpu`. For a project that is not here, follow
[Run a cloned project](../how-to/run-a-cloned-project.md). Each recipe ends by saying how much
of the project [our test](#how-the-recipes-are-tested) runs, which is always on a CPU.

{index}
"""
_CLOSING = """\
## How the recipes are tested

`python dev.py models FOLDER [NAME ...]` runs the recipes on a CPU, on copies of the clones that you
have put in `FOLDER`. So it runs every line above except `git clone`. In place of `your_script.py`,
a test builds the model with random weights and offsets. It compares a forward and a backward with
torchvision's kernel, or with the project's own PyTorch form. Where a recipe says so, it also
compares the losses, and compares NMS with a plain loop. No published checkpoint has been run.

Where a recipe names one of the project's own scripts, the test runs that script too, unedited and
with its default CUDA options. It runs for a few steps on a few generated images, with
`DEFORM_COMPAT=fast,extensions,cuda_as=cpu,strict,report`, and random weights take the place of any
download. This shows that the script runs and reaches deform_compat, and not how well it trains.

The recipes have run with torch 2.14.1, and with the releases in `recipes/pins.txt`.
"""


def text() -> str:
    links = [f"[{recipe.name}](#{recipe.name.lower()})" for recipe in RECIPES]
    opening = _OPENING.format(index=",\n".join(links) + ".")
    return "\n".join([opening, *map(_section, RECIPES), _CLOSING])


def _section(recipe: Recipe) -> str:
    commands = [*(clone.command for clone in recipe.clones), *recipe.commands]
    paragraphs = [
        f"## {recipe.name}",
        "\n".join(["<!-- tested by: python dev.py models -->", "```sh", *commands, "```"]),
        recipe.advice,
        f"Our test of this recipe runs {recipe.checked}.",
    ]
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text(), "utf-8")
