"""`python -m forerun` is the forerun command."""

import sys

from forerun.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
