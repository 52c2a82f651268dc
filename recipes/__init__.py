"""Runs the recipes of docs/models.md on clones of the projects that they name."""
