"""Other packages' Python functions: finds them, and changes only what is safe to change.

docs/architecture.md has a table of what is changed, and in which file.
"""
