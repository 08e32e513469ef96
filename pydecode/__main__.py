"""``python -m pydecode``."""

import sys

from pydecode.cli import main

if __name__ == "__main__":
    sys.exit(main())
