"""The parts of the build that pyproject.toml cannot express."""

from setuptools import setup

setup()
