"""``python -m gpukde`` is the ``gpukde`` command."""

import sys

from gpukde.cli import main

if __name__ == "__main__":
    sys.exit(main())
