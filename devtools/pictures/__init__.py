"""Draws the manual's pictures."""
