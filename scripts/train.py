"""The same as ``snn train``."""

import sys

from snn.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    main()
