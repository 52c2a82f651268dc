"""Show versions, devices, and the back end that each kind of call gets."""

import argparse
import platform
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import deform_compat
from deform_compat.cli import embedded
from deform_compat.cli.check import installed_versions
from deform_compat.names import ATTENTION_COPIES, ENTRY_POINTS
from deform_compat.patching import rescue
from deform_compat.process.import_hook import import_failure
from deform_compat.settings import environment, marker
from deform_compat.settings.words import as_text

_COMPANIONS = ("numpy", "mmcv", "mmcv-lite", "mmcv-full", "onnx", "onnxscript", "torch_tensorrt")


def run(arguments: argparse.Namespace) -> int:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "deform_compat: ")  # the report says the same
        _section("Versions", _versions)
        _section("Auto-patch", _auto_patch)
        _section("Extensions", _extensions)
        if sys.modules.get("torch") is not None:
            _section("Features lost with these versions", _lost_features)
            _section("Devices", _devices)
            _section("Routes of a 3x3 layer", _routes)
    return 0


def _section(title: str, lines: Callable[[], Iterator[str]]) -> None:
    """People run this when things are broken, so a fault or a crash spares what came before."""
    print(title, flush=True)
    try:
        for line in lines():
            print("  " + line.strip("\n").replace("\n", "\n    "), flush=True)
    except Exception as error:
        print(f"  could not find out: {type(error).__name__}: {error}", flush=True)


def _versions() -> Iterator[str]:
    yield f"deform_compat {deform_compat.__version__} in {Path(deform_compat.__file__).parent}"
    yield f"Python {platform.python_version()} at {sys.executable}, on {platform.platform()}"
    yield _imported("torch")
    yield _imported("torchvision")
    if rescue.cause is not None:
        from deform_compat.patching.diagnosis import remedy

        yield f"rescued: {rescue.cause}.\n{remedy()}"
    function = getattr(sys.modules.get("torchvision.ops"), "deform_conv2d", None)
    home = str(getattr(function, "__module__", None))
    if function is not None and home.partition(".")[0] not in ("torchvision", "deform_compat"):
        yield f"torchvision.ops.deform_conv2d was replaced by {home}; patch() takes the place back"
    for name, version in installed_versions(*_COMPANIONS).items():
        yield f"{name} {version}"


def _imported(name: str) -> str:
    if error := import_failure(name):
        release = " ".join(filter(None, (name, installed_versions(name).get(name))))
        return f"{release} does not import: {error}"
    return f"{name} {sys.modules[name].__version__}"


def _auto_patch() -> Iterator[str]:
    path = marker.find()
    variable, stored = environment.from_variable(), environment.from_marker(path)
    words = variable or stored
    if obstacle := embedded.obstacle():
        yield f"off: {obstacle}"
    elif path is None:
        yield "off: no deform_compat.pth is installed here, so only `run` and `auto` switch it on"
    else:
        yield "on" if words and words.settings else "off"
    yield f"{environment.VARIABLE}: {as_text(variable.settings) if variable else 'not set'}"
    yield f"enable: {as_text(stored.settings)}, in {path}" if stored else "enable: not set"
    yield from environment.complaints


def _extensions() -> Iterator[str]:
    from deform_compat.extensions import finder

    for name, status in finder.status().items():
        yield f"{name}: {status}"
    yield f"In any module, under extensions: autograd functions that call {', '.join(ENTRY_POINTS)}"
    yield f"In any module, under fast: {', '.join(ATTENTION_COPIES)}"


def _lost_features() -> Iterator[str]:
    from deform_compat.core import old_torch
    from deform_compat.export import hooks

    yield from [*old_torch.lost_features(), *hooks.lost_features()] or ["none"]


def _devices() -> Iterator[str]:
    from deform_compat.cli.devices import known_devices, load_plugin, present_devices

    for known in known_devices():
        if error := load_plugin(known):
            yield f"{known.plugin} does not import: {error}"
    for device, hardware in present_devices().items():
        yield f"{device} {hardware}".strip()


def _routes() -> Iterator[str]:
    from deform_compat.cli.devices import present_devices
    from deform_compat.cli.routes import describe_routes

    words = environment.asked_for(marker.find())
    forced = words.settings.backend if words and words.settings else None
    first_of_kind: dict[tuple[str, str], str] = {}
    for device, hardware in present_devices().items():
        if first_of_kind.setdefault((device.partition(":")[0], hardware), device) == device:
            yield from describe_routes(device, forced)
