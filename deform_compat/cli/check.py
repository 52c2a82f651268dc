"""Compare every usable back end on this machine's devices with the float64 reference."""

from __future__ import annotations

import argparse
import json
import platform
import sys
import warnings
from contextlib import redirect_stdout, suppress
from importlib import metadata
from typing import Any

from deform_compat import __version__


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", action="append", metavar="D", help="such as cuda:1; may repeat (default: all)")
    add("--json", action="store_true", help="print one JSON document, with progress on stderr")


def run(arguments: argparse.Namespace) -> int:
    versions = {"deform_compat": __version__, "Python": platform.python_version()}
    versions |= installed_versions("torch", "torchvision")
    report: dict[str, Any] = {"versions": versions, "devices": {}, "rows": [], "errors": []}
    # This also keeps what imported packages print out of the document.
    with redirect_stdout(sys.stderr if arguments.json else sys.stdout), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "deform_compat: ")  # the rows say the same
        warnings.filterwarnings("ignore", category=UserWarning)  # a device's, about our dtypes
        print(", ".join(" ".join(item) for item in versions.items()), flush=True)
        try:
            _fill(report, arguments.device)
        except (ImportError, OSError) as error:
            report["errors"].append(f"could not run: {type(error).__name__}: {error}")
        _conclude(report)
    if arguments.json:
        print(json.dumps(report, indent=2))
    return 0 if report["ok"] else 1


def installed_versions(*names: str) -> dict[str, str]:
    """Of these and of the devices' packages. Importing them would be slow, or change the routes."""
    with suppress(Exception):  # torch does not import
        from deform_compat.cli.devices import known_devices

        names += tuple(name for device in known_devices() for name in device.packages)
    found = ((name, next(iter(metadata.distributions(name=name)), None)) for name in names)
    return {name: package.version for name, package in found if package}


def _fill(report: dict[str, Any], requested: list[str] | None) -> None:
    from deform_compat.cli.check_rows import check_device, resolve_devices

    report["devices"], report["errors"] = resolve_devices(requested)
    for device, hardware in report["devices"].items():
        print(f"\n{device} {hardware}".rstrip(), flush=True)
        for row in check_device(device):
            print(row, flush=True)
            report["rows"].append(row.as_json())


def _conclude(report: dict[str, Any]) -> None:
    statuses = [row["status"] for row in report["rows"]]
    report["ok"] = "ok" in statuses and "failed" not in statuses and not report["errors"]
    print()
    for error in report["errors"]:
        print(f"error: {error}")
    counts = ", ".join(f"{statuses.count(word)} {word}" for word in ("ok", "failed", "declined"))
    print(f"{'PASSED' if report['ok'] else 'FAILED'}: {counts}", flush=True)
