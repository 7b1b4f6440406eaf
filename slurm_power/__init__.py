"""GPU power caps, power-panel protection, fast fault recovery and queue ordering for stock Slurm.

To follow a fault to its requeue, start at watchdog/__init__.py. To follow a meter reading to a cap, start at
dimmer/__init__.py. Job options are declared in config/job_options.py. docs/developing.md has the whole map.
"""

# Every prolog imports this file, so it imports nothing.
__version__ = "0.1.0"
