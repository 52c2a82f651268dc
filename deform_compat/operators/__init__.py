"""One folder for each operator, with all that is true of it on every device."""
