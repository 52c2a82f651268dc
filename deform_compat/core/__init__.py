"""Checks on arguments, and the only private calls into torch outside ``export/``."""
