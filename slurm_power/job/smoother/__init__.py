"""Fills a training's gaps with throw-away work, so that its power does not swing; see docs/training.md.

`core` decides when and how much to work, and `matrices` does it. Only that imports PyTorch.
"""

from slurm_power.job.smoother.core import Smoother

__all__ = ["Smoother"]
