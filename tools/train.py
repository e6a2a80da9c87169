#!/usr/bin/env python
"""The same as `cmtmae train`."""

import sys

from cmtmae_mm.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
