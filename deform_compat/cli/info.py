"""Show versions, devices, and the back end that each kind of call gets."""

from __future__ import annotations

import argparse
import platform
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import deform_compat
from deform_compat.cli import embedded
from deform_compat.cli.versions import installed_version, installed_versions
from deform_compat.names import ATTENTION_COPIES, ENTRY_POINTS
from deform_compat.patching import rescue
from deform_compat.process.failures import import_failure
from deform_compat.settings import environment, marker
from deform_compat.settings.words import as_text

# Packages whose versions belong in a bug report, beside torch's and the devices'.
_COMPANIONS = ("numpy", "mmcv", "mmcv-lite", "mmcv-full", "onnx", "onnxscript", "torch_tensorrt")


def run(arguments: argparse.Namespace) -> int:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "deform_compat: ")  # The sections say the same.
        _section("Versions", _versions)
        _section("Auto-patch", _auto_patch)
        _section("Extensions", _extensions)
        if sys.modules.get("torch") is not None:  # The first section has tried to import it.
            _section("Features lost with these versions", _lost_features)
            _section("Devices", _devices)
            _section("Routes of a 3x3 layer", _routes)
    return 0


def _section(title: str, lines: Callable[[], Iterator[str]]) -> None:
    """People run ``info`` when things are broken, so an error or a crash must spare the rest.

    That is why each line is flushed as it comes.
    """
    print(title, flush=True)
    try:
        for text in lines():
            indented = text.strip("\n").replace("\n", "\n    ")
            print(f"  {indented}", flush=True)
    except Exception as error:
        print(f"  could not find out: {type(error).__name__}: {error}", flush=True)


def _versions() -> Iterator[str]:
    yield f"deform_compat {deform_compat.__version__} in {Path(deform_compat.__file__).parent}"
    yield f"Python {platform.python_version()} at {sys.executable}, on {platform.platform()}"
    yield _import_and_describe("torch")
    yield _import_and_describe("torchvision")
    if rescue.cause is not None:
        from deform_compat.patching.diagnosis import remedy

        yield f"rescued: {rescue.cause}.\n{remedy()}"
    if rival := _who_replaced_torchvisions_function():
        yield f"torchvision.ops.deform_conv2d was replaced by {rival}; patch() takes the place back"
    for package, version in installed_versions(_COMPANIONS).items():
        yield f"{package} {version}"


def _import_and_describe(package: str) -> str:
    error = import_failure(package)
    if not error:
        return f"{package} {sys.modules[package].__version__}"
    version = installed_version(package)
    release = f"{package} {version}" if version else package
    return f"{release} does not import: {error}"


def _who_replaced_torchvisions_function() -> str | None:
    """The name of the module, unless that is torchvision's or ours."""
    function = getattr(sys.modules.get("torchvision.ops"), "deform_conv2d", None)
    if function is None:
        return None
    module = str(getattr(function, "__module__", None))
    package = module.partition(".")[0]
    return None if package in ("torchvision", "deform_compat") else module


def _auto_patch() -> Iterator[str]:
    marker_path = marker.find()
    of_variable = environment.from_variable()
    of_marker = environment.from_marker(marker_path)
    in_force = of_marker if of_variable is None else of_variable
    if obstacle := embedded.obstacle():
        yield f"off: {obstacle}"
    elif marker_path is None:
        yield "off: no deform_compat.pth is installed here, so only `run` and `auto` switch it on"
    elif in_force is None or in_force.settings is None:
        yield "off"
    else:
        yield "on"

    if of_variable is None:
        yield f"{environment.VARIABLE}: not set"
    else:
        yield f"{environment.VARIABLE}: {as_text(of_variable.settings)}"
    if of_marker is None:
        yield "enable: not set"
    else:
        yield f"enable: {as_text(of_marker.settings)}, in {marker_path}"
    yield from environment.complaints


def _extensions() -> Iterator[str]:
    from deform_compat.extensions import finder, rule

    for name, status in finder.status().items():
        yield f"{name}: {status}"
    yield from rule.status(Path.cwd())
    yield f"In any module, under extensions: autograd functions that call {', '.join(ENTRY_POINTS)}"
    yield f"In any module, under fast: {', '.join(ATTENTION_COPIES)}"


def _lost_features() -> Iterator[str]:
    from deform_compat.core import old_torch
    from deform_compat.export import hooks

    features = [*old_torch.lost_features(), *hooks.lost_features()]
    yield from features
    if not features:
        yield "none"


def _devices() -> Iterator[str]:
    from deform_compat.core.present_devices import known_devices, load_plugin, present_devices

    for known in known_devices():
        if error := load_plugin(known):
            yield f"{known.plugin} does not import: {error}"
    for device, hardware in present_devices().items():
        yield f"{device} {hardware}".strip()


def _routes() -> Iterator[str]:
    from deform_compat.cli.routes import describe_routes
    from deform_compat.core.present_devices import present_devices, type_of

    forced = _forced_backend()
    described = set()  # Devices of one type and hardware have the same routes.
    for device, hardware in present_devices().items():
        kind = (type_of(device), hardware)
        if kind not in described:
            described.add(kind)
            yield from describe_routes(device, forced)


def _forced_backend() -> str | None:
    words = environment.asked_for(marker.find())
    if words is None or words.settings is None:
        return None
    return words.settings.backend
