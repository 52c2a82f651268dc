"""Compare every usable back end on this machine's devices with the float64 reference."""

from __future__ import annotations

import argparse
import json
import platform
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from deform_compat import __version__
from deform_compat.cli.versions import installed_versions

if TYPE_CHECKING:
    from deform_compat.cli.check_rows import Row
    from deform_compat.core.present_devices import Hardware


@dataclass
class _Report:
    versions: dict[str, str]
    devices: Hardware = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # those that belong to no row

    def count(self, status: str) -> int:
        return [row.status for row in self.rows].count(status)

    @property
    def ok(self) -> bool:
        return self.count("ok") > 0 and self.count("failed") == 0 and not self.errors

    def as_json(self) -> dict[str, object]:
        return {
            "versions": self.versions,
            "devices": self.devices,
            "rows": [row.as_json() for row in self.rows],
            "errors": self.errors,
            "ok": self.ok,
        }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", action="append", metavar="D", help="such as cuda:1; may repeat (default: all)"
    )
    parser.add_argument(
        "--json", action="store_true", help="print one JSON document, with progress on stderr"
    )


def run(arguments: argparse.Namespace) -> int:
    versions = {"deform_compat": __version__, "Python": platform.python_version()}
    versions.update(installed_versions(["torch", "torchvision"]))
    report = _Report(versions)
    # The redirection also keeps what imported packages print out of the JSON document.
    progress = sys.stderr if arguments.json else sys.stdout
    with redirect_stdout(progress), warnings.catch_warnings():
        # The rows say the same as our warnings, and as a device's warnings about a dtype.
        warnings.filterwarnings("ignore", "deform_compat: ")
        warnings.filterwarnings("ignore", category=UserWarning)
        print(", ".join(f"{name} {version}" for name, version in versions.items()), flush=True)
        try:
            _check_devices(report, requested=arguments.device or [])
        except (ImportError, OSError) as error:
            report.errors.append(f"could not run: {type(error).__name__}: {error}")
        _print_conclusion(report)
    if arguments.json:
        print(json.dumps(report.as_json(), indent=2))
    return 0 if report.ok else 1


def _check_devices(report: _Report, requested: Sequence[str]) -> None:
    """Prints each row as it is done, and adds it to the report."""
    from deform_compat.cli.check_rows import check_device
    from deform_compat.core.present_devices import find_devices

    found = find_devices(requested)
    report.devices = found.hardware
    report.errors += found.complaints
    for device, hardware in report.devices.items():
        print(f"\n{device} {hardware}".rstrip(), flush=True)
        for row in check_device(device):
            print(row, flush=True)
            report.rows.append(row)


def _print_conclusion(report: _Report) -> None:
    print()
    for error in report.errors:
        print(f"error: {error}")
    verdict = "PASSED" if report.ok else "FAILED"
    counts = [f"{report.count(status)} {status}" for status in ("ok", "failed", "declined")]
    print(f"{verdict}: {', '.join(counts)}", flush=True)
