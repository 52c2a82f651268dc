"""Learns about an extension from its project's files. Nothing here imports torch, or runs a file.

bindings.py   Reads the names that a source file, or a compiled library, gives to Python.
"""
