"""The state of the patch, and where its settings come from. Nothing here imports torch."""
