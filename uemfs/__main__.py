"""`python -m uemfs` is the `uem` command."""

import sys

from uemfs.cli import main

if __name__ == "__main__":
    sys.exit(main())
