"""Other packages' Python functions whose calls come to us: the table, the swap, the adapters."""
