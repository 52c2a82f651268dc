"""Reads the recipes out of docs/models.md, so that what runs is what the page says."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "models.md"


class Recipe(NamedTuple):
    name: str
    commands: str

    @property
    def check(self) -> str:
        """The module of ``recipes.checks`` that stands in for ``your_script.py``."""
        return self.name.lower().replace("-", "_")

    @property
    def clones(self) -> list[str]:
        """The clone that its commands enter, and any that they name beside that one."""
        return re.findall(r"(?:^cd |\.\./)(\w[\w-]*)", self.commands, re.MULTILINE)


def recipes() -> list[Recipe]:
    """There is one for each row of the table under "Recipes"."""
    after_the_heading = PAGE.read_text("utf-8").partition("## Recipes")[2]
    section = after_the_heading.partition("\n## ")[0]
    (last_command,) = re.findall(r"Then run `(.*?)`", section)
    _header, *rows = re.findall(r"^\| (.*) \|$", section, re.MULTILINE)
    return [_recipe(row, last_command) for row in rows]


def _recipe(row: str, last_command: str) -> Recipe:
    name, folder, packages, notes = [cell.strip() for cell in row.split("|")]
    lines = []
    if folder:
        lines.append(f"cd {folder.strip('`')}")
    if packages:
        lines.append(f"pip install {packages.strip('`')}")
    lines += _first_commands(notes)
    lines.append(_with_added_words(last_command, notes))
    return Recipe(name, "\n".join(lines))


def _first_commands(notes: str) -> list[str]:
    """A row's notes may begin with "First `one command` and `another`"."""
    opening = re.match(r"First(?: (?:and )?`[^`]*`)*", notes)
    if opening is None:
        return []
    return re.findall(r"`([^`]*)`", opening.group())


def _with_added_words(command: str, notes: str) -> str:
    """A row's notes may say "Add `word`", which then joins the value of DEFORM_COMPAT."""
    variable, _, rest = command.partition(" ")
    words = re.findall(r"\bAdd `([^`]*)`", notes)
    return f"{','.join([variable, *words])} {rest}"
