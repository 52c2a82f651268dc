"""Holds results to the float64 reference: one pass rule, for probes, ``verify`` and ``check``."""
