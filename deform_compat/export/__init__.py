"""Deformable models as standard operators, for runtimes that know nothing of them."""

from deform_compat.export.hooks import force_decomposition
from deform_compat.export.lowering import lower

__all__ = ["force_decomposition", "lower"]
