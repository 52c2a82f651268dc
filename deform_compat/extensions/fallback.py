"""Loads an installed extension, and the supplied module in its place if that fails."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from deform_compat.process.import_hook import one_line, warn
from deform_compat.settings import state

# A missing symbol or library, a failed just-in-time build, or a query about the GPU when there is
# none, which is an AssertionError in a CPU-only torch.
_LOAD_ERRORS = (ImportError, OSError, RuntimeError, AssertionError)
_OLD_STYLE = ("__init__", "forward")


def _check_autograd_style(module: ModuleType) -> None:
    """CenterNet's copy of DCNv2 calls instances of autograd functions, which torch has dropped."""
    from torch.autograd import Function

    for name, value in vars(module).items():
        is_function = isinstance(value, type) and issubclass(value, Function)
        if is_function and all(isinstance(vars(value).get(k), FunctionType) for k in _OLD_STYLE):
            raise RuntimeError(f"{name} is a legacy autograd function, which torch cannot run")


def _is_a_namesake(real: ModuleSpec, error: Exception) -> bool:
    """Python code that lacks a package of its own, and says nothing of deformable layers."""
    if not isinstance(error, ModuleNotFoundError) or not str(real.origin).endswith(".py"):
        return False
    missing_package = str(error.name).partition(".")[0]
    if missing_package in ("torch", real.name.partition(".")[0]):
        return False
    folders = [Path(folder) for folder in real.submodule_search_locations or ()]
    files = [file for one in folders for file in one.rglob("*.py")] or [Path(str(real.origin))]
    return not any(b"deform" in file.read_bytes().lower() for file in files)


class FallbackLoader(Loader):
    """Stands in the real module's spec until it loads, and leaves no trace if that works."""

    def __init__(
        self, real: ModuleSpec, supplied: ModuleSpec, on_real: Callable[[str], None]
    ) -> None:
        self._on_real = on_real
        self._loader: Any = real.loader
        self._real = real
        self._supplied = supplied
        self._error: Exception | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        import torch  # noqa: F401 - a working extension cannot find torch's libraries without it

        try:
            module: ModuleType | None = self._loader.create_module(spec)
        except _LOAD_ERRORS as error:
            module, self._error = None, error
        return module

    def exec_module(self, module: ModuleType) -> None:
        self._real.loader = module.__loader__ = self._loader
        error, self._error = self._error, None
        if error is None:
            try:
                self._loader.exec_module(module)
                _check_autograd_style(module)
            except _LOAD_ERRORS as raised:
                if _is_a_namesake(self._real, raised):
                    raise
                error = raised
        if error is None:
            self._on_real(self._real.name)
            return
        warn(
            f"{self._real.name} at {self._real.origin} failed to load "
            f"({type(error).__name__}: {error}), so a stand-in takes its place."
        )
        state.findings[self._real.name] = {f"supplied, since it did not load ({one_line(error)})"}
        self._replace(module)

    def _replace(self, module: ModuleType) -> None:
        for name in list(sys.modules):
            if name.startswith(f"{self._real.name}."):  # the part of a package that did load
                del sys.modules[name]
        vars(module).clear()
        vars(module).update(vars(module_from_spec(self._supplied)))
        assert self._supplied.loader is not None
        self._supplied.loader.exec_module(module)
