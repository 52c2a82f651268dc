"""The file that ``deform-compat enable`` leaves beside ``deform_compat.pth``.

Its format is in docs/reference/settings.md. People may edit it.
"""

from __future__ import annotations

import os

NAME = "deform_compat.enabled"  # deform_compat.pth spells this name too.
VERSION = "1"
_KEYS = ("version", "settings")
_MOST_BYTES = 65536
_UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")  # The byte-order mark, in each order.


def find() -> str | None:
    """Where the marker belongs, or None if no ``deform_compat.pth`` runs in this environment."""
    import site

    folders = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        folders.insert(0, site.getusersitepackages())
    for folder in folders:
        if os.path.isfile(os.path.join(folder, "deform_compat.pth")):
            return os.path.join(folder, NAME)
    return None


def write(path: str, settings: str) -> None:
    """Writes the marker in one step, so that a process that starts meanwhile never sees half."""
    draft = f"{path}.{os.getpid()}"
    try:
        with open(draft, "w", encoding="utf-8") as file:
            file.write("# Written by `deform-compat enable`. `deform-compat disable` removes it.\n")
            file.write(f"version = {VERSION}\nsettings = {settings}\n")
        os.chmod(draft, 0o644)  # Everyone who can use the environment reads it.
        os.replace(draft, path)
    finally:
        if os.path.exists(draft):
            os.remove(draft)


def read(path: str) -> str:
    """The text of the settings. A ValueError says what is wrong with the file."""
    fields: dict[str, str] = {}
    faults = []
    for number, line in enumerate(_text_of(path).splitlines(), start=1):
        content = line.partition("#")[0].strip()
        if not content:
            continue
        key, equals, value = content.partition("=")
        key = key.strip().lower()
        if key in fields:
            faults.append(f"line {number} repeats {key!r}")
        elif equals and key in _KEYS:
            fields[key] = value.strip().strip("\"'")
        else:
            faults.append(f"line {number} is {content[:40]!r}, expected 'settings = ...'")
    # A wrong version is the fault to report, since a later format may allow other lines.
    if fields.get("version", VERSION) != VERSION:
        raise ValueError(f"its version is {fields['version']!r}, but this release reads {VERSION}")
    faults += [f"it gives no {key}" for key in _KEYS if not fields.get(key)]
    if faults:
        raise ValueError(faults[0])
    return fields["settings"]


def _text_of(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise ValueError(f"it cannot be read ({error.strerror})") from None
    if len(data) > _MOST_BYTES:
        raise ValueError("it is too long")
    # Windows editors add a byte-order mark, and PowerShell writes UTF-16.
    encoding = "utf-16" if data.startswith(_UTF16_MARKS) else "utf-8"
    return data.decode(encoding, errors="replace").lstrip("\ufeff")
