"""``deform-compat run`` puts this folder on PYTHONPATH where no ``deform_compat.pth`` runs."""
