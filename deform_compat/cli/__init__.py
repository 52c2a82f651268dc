"""The ``deform-compat`` command: one module for each of its subcommands."""
