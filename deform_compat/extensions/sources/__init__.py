"""Learns about an extension from its project's files. Nothing here imports torch, or runs a file.

tree.py           Lists and reads a project's files, within bounds.
bindings.py       Reads the names that a source file, or a compiled library, gives to Python.
search.py         Finds the sources of the module that an import did not find.
python_files.py   Reads what the project's Python does with that module, and without it.
"""
