"""Runs on devices that other people wrote and that need no accelerator. It needs micromamba.

On each: ``check``, and tests/portable/real_devices/, which has the parity suite and the example's
training.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / ".venv-devices"
_TEST_TOOLS = ("pytest", "hypothesis", "scikit-learn")


class Device(NamedTuple):
    python: Path
    variables: dict[str, str]


def _once(name: str, *commands: list[object]) -> None:
    stamp = FOLDER / f"installed-{name}"
    if not stamp.exists():
        for command in commands:
            subprocess.run(list(map(str, command)), check=True)
        stamp.touch()


def _conda(folder: Path, *packages: str) -> list[object]:
    return ["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", *packages]


def _pip(python: Path, *arguments: object) -> list[object]:
    return [python, "-m", "pip", "install", "--quiet", *arguments]


def _torch_2_9() -> Path:
    """The newest that torch-xla has a wheel for."""
    folder = FOLDER / "torch-2.9"
    packages = ("python=3.11", "pytorch=2.9.1=cpu_generic*", "torchvision=0.24.1=cpu*", "pip")
    _once("torch-2.9", _conda(folder, *packages), _pip(folder / "bin/python", *_TEST_TOOLS))
    return folder / "bin/python"


def xla() -> Device:
    python = _torch_2_9()
    _once("xla", _pip(python, "torch-xla==2.9.0"))
    # The last two keep it from looking for a TPU over the network.
    names = ("PJRT_DEVICE", "TPU_SKIP_MDS_QUERY", "XLA_REGISTER_INSTALLED_PLUGINS")
    return Device(python, dict(zip(names, ("CPU", "1", "0"))))


def jax() -> Device:
    python, folder = _torch_2_9(), FOLDER / "torchax"
    packages = "torchax==0.0.13 jax==0.10.2 jaxlib==0.10.2 opt_einsum optax absl-py ml_dtypes"
    _once("torchax", _pip(python, "--no-deps", "--target", folder, *packages.split()))
    return Device(python, {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(folder)})


def vulkan() -> Device:
    python, driver, folder = Path(sys.executable), FOLDER / "lavapipe", FOLDER / "torchvulkan"
    _once(
        "vulkan",
        _conda(driver, "mesa-lavapipe=26.2.3", "libvulkan-loader"),
        _pip(python, "--no-deps", "--target", folder, "torchvulkan==0.2.1"),
    )
    variables = {
        "VK_ICD_FILENAMES": str(driver / "share/vulkan/icd.d/lvp_icd.x86_64.json"),
        "LD_LIBRARY_PATH": str(driver / "lib"),
        "LP_NUM_THREADS": "1",
        "PYTHONPATH": str(folder),
    }
    return Device(python, variables)


DEVICES = {
    "lazy": lambda: Device(Path(sys.executable), {}),
    "xla": xla,
    "jax": jax,
    "vulkan": vulkan,
}


def failures_on(name: str, device: Device) -> list[str]:
    path = os.pathsep.join(filter(None, [str(ROOT), device.variables.get("PYTHONPATH")]))
    variables = {**os.environ, **device.variables, "PYTHONPATH": path, "TEST_DEVICE": name}
    steps = {
        "check": ["-m", "deform_compat", "check", "--device", name],
        "tests": ["-m", "pytest", "-q", "tests/portable/real_devices"],
    }
    return [
        step
        for step, arguments in steps.items()
        if subprocess.call([str(device.python), *arguments], cwd=ROOT, env=variables)
    ]


def main() -> int:
    parser = argparse.ArgumentParser(prog="dev.py devices", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="device", help=f"of {', '.join(DEVICES)}")
    names = parser.parse_args().names or list(DEVICES)
    if unknown := set(names) - set(DEVICES):
        parser.error(f"unknown device {unknown.pop()!r}")
    FOLDER.mkdir(exist_ok=True)
    failed = {name: failures_on(name, DEVICES[name]()) for name in names}
    for name, steps in failed.items():
        print(f"{name}: {'FAILED in ' + ', '.join(steps) if steps else 'passed'}")
    return any(failed.values())


if __name__ == "__main__":
    sys.exit(main())
