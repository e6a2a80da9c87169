"""setup.py and `cmtmae --version` run this file alone."""

__version__ = "0.2.0"
