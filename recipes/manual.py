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
        """The one that it enters, and any beside that one."""
        return re.findall(r"(?:^cd |\.\./)(\w[\w-]*)", self.commands, re.MULTILINE)


def recipes() -> list[Recipe]:
    """Each is a row of the table, whose notes may begin with commands to run first."""
    section = PAGE.read_text("utf-8").partition("## Recipes")[2].partition("\n## ")[0]
    command = re.search(r"Then run `(.*?)`", section)[1]
    found = []
    for row in re.findall(r"^\| (.*) \|$", section, re.MULTILINE)[1:]:
        name, folder, packages, notes = [cell.strip() for cell in f"{row} ".split("|")]
        first = re.match(r"First((?: (?:and )?`[^`]*`)*)", notes)
        lines = [f"cd {folder.strip('`')}"] * bool(folder)
        lines += [f"pip install {packages.strip('`')}"] * bool(packages)
        lines += re.findall(r"`([^`]*)`", first[1]) if first else []
        found.append(Recipe(name, "\n".join([*lines, command])))
    return found
