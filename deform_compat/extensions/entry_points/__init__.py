"""The extensions' functions, with one file for each project that first declared them.

Each is an ordinary function with upstream's parameters, which packs them for one of the typed
functions in the folder above. Some parameters go unused: scratch buffers such as ``columns`` and
``ones``, and settings of a CUDA launch such as ``im2col_step``.

    facts.py       ``@entry_point``, by which each function declares what others must know of it.
    exposing.py    Puts the functions into a supplied module, and matches a call to its signature.
    catalogue.py   All the tables, for an extension that is known only by the names that it binds.
    detectors.py   Chooses among the detection operators that share a name and a signature.

To add an entry point, write it under ``@entry_point`` and list it in its file's table of names.
"""
