"""The ``deform-compat`` command. ``main.py`` lists its subcommands, which have one module each."""
