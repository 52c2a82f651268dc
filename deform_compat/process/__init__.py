"""Plumbing that is shared with the whole process: imports and locks. It imports no torch."""
