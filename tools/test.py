#!/usr/bin/env python
"""The same as `cmtmae test`."""

import sys

from cmtmae_mm.cli import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
