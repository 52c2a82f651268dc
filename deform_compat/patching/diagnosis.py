"""Says why torchvision's C++ library is unusable, which torchvision keeps to itself."""

from __future__ import annotations

import ctypes
import re
from importlib import metadata
from pathlib import Path
from types import ModuleType

import torch


def library_fault(extension: ModuleType, cuda_mismatch: str | None) -> str:
    folder = Path(str(extension.__file__)).parent
    subject = _name_of_release(folder)
    if cuda_mismatch:
        versions = cuda_mismatch.partition(" Please")[0].rpartition("versions. ")[2].rstrip(".")
        return f"{subject} was built for another CUDA than torch {torch.__version__} ({versions})"
    libraries = [path for path in sorted(folder.glob("_C*")) if path.suffix in (".so", ".pyd")]
    if not libraries:
        return f"{subject} has no C++ library in {folder}"
    reason = _load_error(libraries[0])
    return f"the C++ library of {subject} does not load with torch {torch.__version__} ({reason})"


def remedy() -> str:
    release = torch.__version__.partition("+")[0]
    return (
        f"To repair it, run `pip uninstall torchvision`, then `pip install torch=={release} "
        f"torchvision` with the index that your torch came from."
    )


def _name_of_release(folder: Path) -> str:
    for found in metadata.distributions(name="torchvision", path=[str(folder.parent)]):
        for requirement in found.requires or ():
            if pin := re.fullmatch(r"torch ?\(?([<>=~][^;)]+)\)?", requirement):
                return f"torchvision {found.version} (made for torch{pin[1]})"
        return f"torchvision {found.version}"
    return "torchvision"


def _load_error(library: Path) -> str:
    try:
        ctypes.CDLL(str(library))
    except OSError as error:
        return str(error).removeprefix(f"{library}: ")
    return f"{library.name} was built for another Python"
