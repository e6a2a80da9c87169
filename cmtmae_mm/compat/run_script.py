"""`python -m cmtmae_mm.compat.run_script SCRIPT ...` runs a script with the package imported.

mmdet's tools import mmcv's operators before they read a config. Can go with `mmcv_ops.py`.
"""

import runpy
import sys

if __name__ == "__main__":
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
