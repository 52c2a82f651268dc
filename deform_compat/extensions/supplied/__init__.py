"""The modules that the finder supplies. ``names.FOREIGN`` says which file serves which name,
and common.py serves every extension that it does not list.

Each is loaded under the name of the module that it stands in for. So its classes pickle under
upstream's names, and such a pickle loads with the real extension too.
"""
