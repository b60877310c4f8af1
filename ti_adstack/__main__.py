"""`python -m ti_adstack`."""

import sys

from ti_adstack.cli import main

if __name__ == "__main__":
    sys.exit(main())
