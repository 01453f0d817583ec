"""`python -m forerun.launch_server` is `forerun serve`, under the name that SGLang's launch lines use."""

import sys

from forerun.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
