"""Plumbing that is shared with the whole process. Nothing here imports torch.

import_hook.py       The import hook. It calls back after an import, and supplies modules.
importers.py         Finds the code that is importing a module.
probes.py            Tells code that needs a name from code that only asks whether it exists.
syntax.py            Reads other people's Python files.
modules.py           Looks into other people's modules, functions and classes.
deformable_code.py   Recognises copies of attention, and autograd functions around an extension.
failures.py          Tells of a failure without causing one.
single_copy.py       Keeps a second import of this package from making a second copy of it.
locks.py             A lock that survives a fork.
"""
