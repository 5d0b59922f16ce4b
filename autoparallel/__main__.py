"""The entry point of `python -m autoparallel`."""

import sys

from autoparallel.cli import main

if __name__ == "__main__":
    sys.exit(main())
