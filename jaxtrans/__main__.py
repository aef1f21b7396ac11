"""`python -m jaxtrans`."""

import sys

from jaxtrans.cli import main

if __name__ == "__main__":
    sys.exit(main())
