"""`python -m truemesh`, which is also how `torchrun -m truemesh` enters."""

import sys

from truemesh.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
