"""What the build of the kernel and its loader agree on. setup.py imports this, without torch."""

import hashlib
import sys
from pathlib import Path

SOURCES = Path(__file__).with_name("kernel")


def file_name(build: str, system: str = sys.platform) -> str:
    return f"_kernel_{build}.{'dll' if system == 'win32' else 'so'}"


def source_files() -> list[Path]:
    return sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")], key=lambda path: path.name)


def source_digest() -> int:
    """Compiled into each library, which so tells what source it was built from."""
    text = b"\0".join(path.read_bytes() for path in source_files()).replace(b"\r\n", b"\n")
    return int(hashlib.sha256(text).hexdigest()[:15], 16)
