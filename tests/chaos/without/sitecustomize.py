"""On the lab's PYTHONPATH only under `--without`."""

import os
import sys

if "slurm_power" in sys.orig_argv:
    from rules import RULES

    RULES[os.environ["CHAOS_WITHOUT"]]()
