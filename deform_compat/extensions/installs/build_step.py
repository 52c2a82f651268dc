"""Runs each of a project's builds, and leaves out one that fails if we can supply it.

A sibling's failure is forgiven only beside that of a known extension. If the known one has built,
the compiler works, and the fault lies in the sibling.
"""

from __future__ import annotations

import copy
import functools
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from setuptools import Extension  # type: ignore[import-untyped]

from deform_compat.extensions import rule
from deform_compat.extensions.installs import notices
from deform_compat.extensions.sources import search, tree
from deform_compat.extensions.sources.bindings import Bindings, bound_in, module_defined_by
from deform_compat.process.failures import one_line
from deform_compat.process.modules import restore_in_class

Command = Any  # An instance of torch's ``BuildExtension``, whose base is distutils' ``build_ext``.


class UnbuildableExtension(Extension):  # type: ignore[misc]
    """It takes the place of a ``CUDAExtension`` on a machine that cannot build one."""

    def __init__(self, name: str, sources: list[str], why: str) -> None:
        super().__init__(name, sources)
        self.why = why


class _Failure(NamedTuple):
    extension: Extension
    bindings: Bindings
    error: Exception


def wrap(command_class: type[Command], undo: ExitStack) -> None:
    real = command_class.build_extensions

    @functools.wraps(real)
    def build_extensions(command: Command) -> None:
        if any(rule.is_known(_bindings_of(each)) for each in command.extensions):
            _build_what_builds(command, real)
        else:
            for extension in command.extensions:
                _raise_if_unbuildable(extension)
            real(command)

    command_class.build_extensions = build_extensions
    undo.callback(restore_in_class, command_class, "build_extensions", build_extensions, real)


def _build_what_builds(command: Command, build_extensions: Callable[[Command], None]) -> None:
    """It builds them one at a time, since torch gives up on all at the first failure."""
    compiler = command.compiler
    built = []
    failures = []
    for extension in list(command.extensions):
        command.extensions = [extension]
        command.compiler = copy.deepcopy(compiler)  # torch wraps its methods for each run.
        try:
            _raise_if_unbuildable(extension)
            build_extensions(command)
        except Exception as error:
            bindings = _bindings_of(extension)
            if not bindings.functions:
                raise
            failures.append(_Failure(extension, bindings, error))
        else:
            built.append(extension)
    only_siblings_failed = not any(rule.is_known(failure.bindings) for failure in failures)
    if failures and only_siblings_failed:
        raise failures[0].error
    command.extensions = built  # The later steps copy and list the libraries of these.
    for failure in failures:
        _install_the_sources(command, failure.extension)
        notices.say(_notice(failure))


def _raise_if_unbuildable(extension: Extension) -> None:
    if isinstance(extension, UnbuildableExtension):
        raise OSError(extension.why)


def _files_of(extension: Extension) -> list[Path]:
    """``cythonize`` has put the C++ that it wrote in place of each Cython file."""
    files = []
    for source in extension.sources:
        cython = Path(source).with_suffix(".pyx")
        files.append(cython if cython.is_file() else Path(source))
    return list(dict.fromkeys(files))


def _bindings_of(extension: Extension) -> Bindings:
    return bound_in(_files_of(extension))


def _install_the_sources(command: Command, extension: Extension) -> None:
    """They go where the library would have gone, for an install that leaves the clone behind."""
    *packages, name = extension.name.split(".")
    folder = Path(command.build_lib, *packages, name + search.INSTALLED)
    for main in _files_of(extension):
        if module_defined_by(main) is None:
            continue
        # The file that defines the module takes its name, which is how it will be found.
        copies = {main: folder / f"{name}{main.suffix}"}
        for file in tree.sources_in(main.parent):  # The kernels tell some variants apart.
            if module_defined_by(file) is None:
                copies[file] = folder / file.relative_to(main.parent)
        for file, target in copies.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)


def _notice(failure: _Failure) -> str:
    missing = rule.missing_from(failure.bindings)
    lack = f" These functions will raise when called: {', '.join(missing)}." if missing else ""
    return (
        f"{failure.extension.name} was not built ({one_line(failure.error)}), so the install goes "
        f"on without it. Run with DEFORM_COMPAT=extensions, and we supply it.{lack}"
    )
