"""Stand-ins for a broken install, made from the working torchvision."""

import os
import shutil
from importlib.util import find_spec
from pathlib import Path


def without_library(folder):
    """Fills a folder for PYTHONPATH. Returns where the library would be."""
    package = folder / "torchvision"
    package.mkdir()
    for entry in Path(find_spec("torchvision").origin).parent.iterdir():
        if entry.name.startswith("_C"):
            library = package / entry.name
        elif os.name != "nt":  # On Windows, a link needs a privilege.
            (package / entry.name).symlink_to(entry)
        elif entry.is_dir():
            shutil.copytree(entry, package / entry.name)
        else:
            shutil.copy(entry, package / entry.name)
    return library


def with_unloadable_library(folder):
    without_library(folder).write_bytes(b"not a library" * 100)
