"""``python -m deform_compat``."""

import sys

from deform_compat.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
