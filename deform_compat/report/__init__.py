"""The ``report`` setting: a table at exit of what reached the patch."""
