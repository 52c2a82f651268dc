"""The state of the patch, and where its settings come from. Nothing here imports torch.

state.py         The settings that are in force, and all else that the patch knows of itself.
words.py         Settings as text, such as ``fast,verify``.
environment.py   Reads those words from DEFORM_COMPAT, or else from the marker.
marker.py        The file that ``deform-compat enable`` writes.
demands.py       Whether ``strict`` and ``report`` still hold when the process ends.
"""
