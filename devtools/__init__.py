"""The tasks of dev.py, and the compilers that setup.py calls."""
