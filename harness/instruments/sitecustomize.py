"""Runs the files that $UEM_INSTRUMENT names in each daemon that has this directory on its path."""

import os
import sys
from itertools import pairwise

if set(pairwise(sys.orig_argv[3:6])) & {("uemfs", "node"), ("uemfs", "registry")}:
    import runpy

    # What the daemon starts is left alone.
    _, _, earlier = os.environ.pop("PYTHONPATH").partition(os.pathsep)
    os.environ.update({"PYTHONPATH": earlier} if earlier else {})
    for path in os.environ.pop("UEM_INSTRUMENT").split(os.pathsep):
        runpy.run_path(path)
