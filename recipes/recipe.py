"""What a recipe is: the commands that get one real project running."""

from __future__ import annotations

from pathlib import Path, PurePosixPath
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent


class Clone(NamedTuple):
    repository: str  # It is "owner/name" on GitHub.
    tag: str = ""
    renamed_to: str = ""

    @property
    def folder(self) -> str:
        return self.renamed_to or self.repository.partition("/")[2]

    @property
    def command(self) -> str:
        tag = f"--branch {self.tag}" if self.tag else ""
        words = ["git clone", tag, f"https://github.com/{self.repository}", self.renamed_to]
        return " ".join(word for word in words if word)


class Recipe(NamedTuple):
    name: str
    checked: str  # For the page: what its check runs.
    clones: tuple[Clone, ...] = ()
    subfolder: str = ""  # Where to work, inside the first clone.
    packages: str = ""
    preparation: tuple[str, ...] = ()  # These commands come after the packages' install.
    settings: str = "fast,extensions"
    advice: str = ""  # For the page: what else a user must know.

    @property
    def check(self) -> str:
        """The module of ``recipes.checks`` that stands in for ``your_script.py``."""
        return self.name.lower().replace("-", "_")

    @property
    def commands(self) -> list[str]:
        """What to type in the folder that holds the clones."""
        commands = []
        if self.clones:
            commands.append(f"cd {PurePosixPath(self.clones[0].folder, self.subfolder)}")
        if self.packages:
            commands.append(f"pip install {self.packages}")
        commands += self.preparation
        commands.append(f"DEFORM_COMPAT={self.settings} python your_script.py")
        return commands
