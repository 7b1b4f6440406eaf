"""The options of `slurm-power profile`: the caps to try, and the arguments for sbatch."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.text import quoted
from slurm_power.units import Amount, parse_amount

MAX_CAPS = 50
_DEFAULT_COUNT = 5
_DEFAULT_LOWEST_SHARE = 0.4  # Measured jobs lose pace faster than they save power below about this.


@dataclass(frozen=True, kw_only=True)
class ProfileOptions:
    arguments: tuple[str, ...]  # sbatch's
    caps_w: tuple[int, ...]
    repeats: int = 1
    parallel: int = 1
    warm_up_s: float | None = None
    duration_s: float | None = None


def check_arguments(arguments: Sequence[str]) -> None:
    """Raise ValueError for arguments of sbatch that would defeat a profile."""
    if not arguments[0].startswith("-") and not os.path.isfile(arguments[0]):
        example = "-- --gres=gpu:8 --wrap 'srun python train.py'"
        raise ValueError(f"{quoted(arguments[0])} is not a batch script here; for a command, write {example}")
    for word in arguments:
        name = word.partition("=")[0]
        if name == "--gpu-power":
            raise ValueError("the profile sets --gpu-power itself; choose the caps with --caps")
        if name in ("--wait", "--test-only", "--clusters"):
            raise ValueError(f"with sbatch's {name}, the job cannot be followed; leave it out")
        if not word.startswith("-") and os.path.isfile(word):
            return  # The rest are the script's own.


def parse_caps(text: str) -> tuple[Amount, ...]:
    amounts = tuple(parse_amount(part) for part in text.split(",") if part.strip())
    if not 1 <= len(amounts) <= MAX_CAPS or min(amount.value for amount in amounts) < 1:
        raise ValueError(f"{quoted(text)} is not 1 to {MAX_CAPS} caps above zero; write it like 400W,550W,700W")
    return amounts


def gpu_max_w(config: Config, nodes: Collection[str] | None = None) -> float | None:
    """The GPUs' highest limit on these nodes or on all, if the config lists them and they agree."""
    kinds = [kind for kind in config.hardware if kind.gpus and (nodes is None or set(nodes) & set(kind.nodes))]
    found = {kind.gpu_max for kind in kinds}
    return found.pop() if len(found) == 1 else None


def choose_caps_w(asked: Sequence[Amount] | None, config: Config) -> tuple[int, ...]:
    if asked and not any(amount.is_percent for amount in asked):
        return tuple(sorted({int(amount.value) for amount in asked}))
    is_mixed = any(kind.gpus for kind in config.hardware) and not gpu_max_w(config)
    top_w = None if is_mixed else min(filter(None, (config.caps.max, gpu_max_w(config))), default=None)
    if not top_w:
        raise SlurmPowerError(
            "the config does not tell the GPUs' highest cap; give --caps in watts, like 400W,550W,700W"
        )
    if asked:
        return tuple(sorted({max(1, int(amount.watts(top_w) + 1e-6)) for amount in asked}))
    low_w = min(top_w, max(_DEFAULT_LOWEST_SHARE * top_w, config.caps.min or 0, *(k.gpu_min for k in config.hardware)))
    return tuple(sorted({round(low_w + (top_w - low_w) * i / (_DEFAULT_COUNT - 1)) for i in range(_DEFAULT_COUNT)}))
