"""Says why torchvision's C++ library is unusable, which torchvision keeps to itself."""

from __future__ import annotations

import ctypes
import re
from importlib import metadata
from pathlib import Path
from types import ModuleType

import torch

# The requirement of one release of torch, such as "torch==2.7.1" or "torch (==2.1.2)".
_TORCH_PIN = re.compile(r"torch ?\(?(?P<versions>[<>=~][^;)]+)\)?")


def library_fault(extension: ModuleType, cuda_mismatch: str | None) -> str:
    """The cause, as a sentence without its full stop.

    Args:
        extension: the module ``torchvision.extension``.
        cuda_mismatch: its error's message, if it refused this torch's CUDA.
    """
    folder = Path(str(extension.__file__)).parent
    subject = _name_of_release(folder)
    if cuda_mismatch:
        versions = _cuda_versions_in(cuda_mismatch)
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


def _cuda_versions_in(message: str) -> str:
    """The middle sentence of "Detected ... versions. PyTorch has CUDA ... Please reinstall ..."."""
    without_advice = message.partition(" Please")[0]
    return without_advice.split("versions. ")[-1].rstrip(".")


def _name_of_release(folder: Path) -> str:
    """Such as "torchvision 0.22.1 (made for torch==2.7.1)", as far as its metadata tells."""
    releases = list(metadata.distributions(name="torchvision", path=[str(folder.parent)]))
    if not releases:
        return "torchvision"
    release = releases[0]
    for requirement in release.requires or ():
        pin = _TORCH_PIN.fullmatch(requirement)
        if pin is not None:
            return f"torchvision {release.version} (made for torch{pin['versions']})"
    return f"torchvision {release.version}"


def _load_error(library: Path) -> str:
    """Loads the library again, to hear the system's reason. If it loads, Python refused it."""
    try:
        ctypes.CDLL(str(library))
    except OSError as error:
        return str(error).removeprefix(f"{library}: ")
    return f"{library.name} was built for another Python"
