"""An embedded Python, such as ComfyUI's: a ``._pth`` file beside it fixes its search path."""

from __future__ import annotations

import sys
from pathlib import Path

from deform_compat.settings import marker


def obstacle() -> str | None:
    """Why nothing can switch the patch on when this Python starts, if that is so."""
    path_file = next(Path(sys.executable).parent.glob("python*._pth"), None)
    # A Python that has obeyed such a file is in isolated mode.
    if path_file is None or not sys.flags.isolated:
        return None
    if sys.flags.no_site:
        return f"this Python runs no start-up files. Add the line `import site` to {path_file}"
    if marker.find() is None:
        return (
            f"{path_file} makes this Python ignore PYTHONPATH, and it has no deform_compat.pth. "
            f"Install the package with its own pip, without --target."
        )
    return None
