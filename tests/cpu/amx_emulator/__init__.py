"""An emulator of AMX, on which the kernel runs unmodified.

A processor without the unit raises SIGILL at each of its instructions. A handler then does the
instruction's work, and lets the program go on.

    handler.cpp         The handler, and the functions that Python calls.
    decoding.h          Reads one instruction's bytes.
    tile_unit.h         The tiles, their instructions, and the rules by which those fault.
    conversion.h        The one instruction of AVX512-BF16 that the kernel uses beside them.
    saved_registers.h   The registers of the interrupted thread.
    marker.h            Sends an instruction to the emulator on any processor.
    controls.cpp        Single instructions, with which test_emulator.py checks all this.

It shows nothing about speed, or about how the kernel finds a real unit and asks Linux for it.
"""

import ctypes
from contextlib import contextmanager
from pathlib import Path

from tests.support.native import built_library

SOURCES = Path(__file__).parent


class AmxFault(Exception):
    """An instruction broke a rule of the hardware, or reached outside its buffer."""


class AmxEmulator:
    def __init__(self):
        path = built_library(SOURCES / "handler.cpp", "amx_emulator.so", "-O3")
        self._code = ctypes.CDLL(str(path))
        self._code.count_products.restype = ctypes.c_int64
        self._code.first_fault.restype = ctypes.c_char_p

    @property
    def products(self):
        """How many tile products all threads have run since the handler was installed."""
        return self._code.count_products()

    @contextmanager
    def installed(self):
        """Handles SIGILL within the block, and raises the first fault at its end.

        An unknown instruction cannot be stepped over. It goes to the earlier handler, which is
        faulthandler's under pytest, and ends the process.
        """
        self._code.install()
        try:
            yield self
        finally:
            self._code.uninstall()
            if fault := self._code.first_fault():
                raise AmxFault(fault.decode())
