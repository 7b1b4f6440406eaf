"""Fills a training's gaps with throw-away work, so that its power does not swing; see docs/training.md.

`core` runs the threads, `pacing` says how much work to do, and `matrices` does it. Only that imports PyTorch.
"""

from slurm_power.job.smoother.core import Smoother

__all__ = ["Smoother"]
