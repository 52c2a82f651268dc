"""The versions of installed packages, for ``info`` and ``check``."""

from __future__ import annotations

from collections.abc import Iterable
from importlib import metadata


def installed_version(package: str) -> str | None:
    """It reads the metadata, since an import would be slow, or change the routes."""
    distribution = next(iter(metadata.distributions(name=package)), None)
    return None if distribution is None else distribution.version


def installed_versions(packages: Iterable[str]) -> dict[str, str]:
    """Of those that are installed, among these packages and the devices' own."""
    versions = {}
    for package in [*packages, *_packages_of_devices()]:
        version = installed_version(package)
        if version is not None:
            versions[package] = version
    return versions


def _packages_of_devices() -> list[str]:
    try:
        from deform_compat.core.present_devices import known_devices

        return [package for device in known_devices() for package in device.packages]
    except Exception:  # torch does not import, which the commands report in their own way.
        return []
