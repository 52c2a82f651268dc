"""Plumbing that is shared with the whole process. Nothing here imports torch.

import_hook.py   The one import finder. It calls back after an import, and supplies modules.
modules.py       Looks into other people's modules, functions and classes.
single_copy.py   Keeps a second import of this package from making a second copy of it.
locks.py         A lock that survives a fork.
"""
