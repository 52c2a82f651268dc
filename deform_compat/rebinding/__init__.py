"""Takes over other packages' Python functions: the watch, the swap and the adapters."""
