"""``import deform_compat.auto`` patches torchvision as soon as that is imported.

It imports no torch, so it suits a ``sitecustomize.py``. ``DEFORM_COMPAT`` gives the settings.
"""

from deform_compat.dormant import start as _start

_start(on_by_default=True)
