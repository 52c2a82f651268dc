"""What the build of the kernel and its loader agree on. setup.py imports this, without torch."""

import hashlib
import sys
from pathlib import Path

SOURCES = Path(__file__).with_name("kernel")
# Beside the build for each instruction set, there is one for ONNX Runtime that holds them all.
ONNXRUNTIME = "onnxruntime"
ONNXRUNTIME_SOURCES = Path(__file__).with_name(ONNXRUNTIME)
_DIGEST_DIGITS = 15  # So many hexadecimal digits fit a signed 64-bit integer.


def file_name(build: str, system: str = sys.platform) -> str:
    suffix = "dll" if system == "win32" else "so"
    return f"_kernel_{build}.{suffix}"


def source_files() -> list[Path]:
    return sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")], key=lambda path: path.name)


def source_digest() -> int:
    """This is compiled into each library, so that one built from other source can be refused."""
    text = b"\0".join(path.read_bytes() for path in source_files())
    text = text.replace(b"\r\n", b"\n")  # Git may change the line endings on Windows.
    return int(hashlib.sha256(text).hexdigest()[:_DIGEST_DIGITS], 16)
