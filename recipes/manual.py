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
        return re.findall(r"(?:^cd |\.\./)([\w-]+)", self.commands, re.MULTILINE)


def recipes() -> list[Recipe]:
    """Each is a shell block right under a third-level heading."""
    found = re.findall(r"^### (\S+)\n\n```sh\n(.*?)```", PAGE.read_text("utf-8"), re.M | re.S)
    return [Recipe(*pair) for pair in found]
