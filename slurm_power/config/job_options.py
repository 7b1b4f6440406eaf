"""The options that slurm-power adds to sbatch, srun and salloc. This is the only place that declares them.

From JOB_OPTIONS come the SPANK plugin's option table (setup/hooks.py passes it to the compiler), the job-submit
filter's look-ups (setup/lua.py), the variables that the hooks pass on, and what the agent reads into a job's claim,
which is its record of that job. An option's *granted* value is what is left after the site's bounds.

To add an option:

1. Declare it here, and put it at the END of JOB_OPTIONS. An installed plugin reads the granted values by position.
2. Add its `claim_field` to `Claim` in agent/caps/state.py, with None as the default.
3. Act on it in `_grant` in agent/caps/limits.py, and give the granted value to `_job_file_text` in agent/caps/node.py.
4. To refuse a bad value at submit time too, add a function to CHECKS in spank/filter.lua.
5. If dimmerd needs the value, add it to `GpuReport` in wire/messages.py and to `Gpus` in dimmer/estimate/fleet.py.
6. Document it, and run `slurm-power install` again, which rebuilds the plugin and the filter.

Every prolog imports this module, so it imports nothing until a value is parsed, not even `typing`.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from slurm_power.units import Amount


class JobOption:
    def __init__(
        self,
        *,
        flag: str,
        argument: str,
        help_text: str,
        parse: "Callable[[str], Any]",
        claim_field: str,
        task_variable: str,
    ) -> None:
        self.flag = flag  # without the two dashes
        self.argument = argument  # its name in `sbatch --help`
        self.help_text = help_text
        self.parse = parse  # It takes the user's unchecked text, and raises ValueError.
        self.claim_field = claim_field  # where the agent keeps that text
        self.task_variable = task_variable  # shows the job's tasks the value that was granted

        # Slurm carries the user's text under these names.
        self.name = flag.replace("-", "_")
        self.submit_variable = f"_SLURM_SPANK_OPTION_gpupower_{self.name}"  # as the filter sees it
        self.hook_variable = f"SPANK_{self.submit_variable}"  # in the prolog, the epilog and the job's announcement
        self.step_variable = f"SLURM_{self.hook_variable}"  # as a step inherits it from its job
        # The plugin's copy, since slurmd hides `hook_variable` where another plugin has a prolog or an epilog.
        self.hook_copy_variable = f"SPANK_gpupower_{self.name}"


def _parse_power(text: str) -> "Amount":
    from slurm_power.units import parse_amount

    return parse_amount(text)


def _parse_tier(text: str) -> str:
    from slurm_power.config.types import TIERS

    tier = text.strip().lower()
    if tier not in TIERS:
        raise ValueError(f"{text!r} is not a tier; use {' or '.join(TIERS)}")
    return tier


GPU_POWER = JobOption(
    flag="gpu-power",
    argument="WATTS",
    help_text="Cap each of the job's GPUs at this power: 450W, 450, or 80% of the highest cap allowed.",
    parse=_parse_power,
    claim_field="asked_power",
    task_variable="SLURM_POWER_CAP_W",
)
POWER_TIER = JobOption(
    flag="power-tier",
    argument="TIER",
    help_text="When power runs short, flexible jobs are dimmed first, then normal ones, then critical ones.",
    parse=_parse_tier,
    claim_field="asked_tier",
    task_variable="SLURM_POWER_TIER",
)
JOB_OPTIONS = (GPU_POWER, POWER_TIER)

HOOK_VARIABLES = tuple(name for option in JOB_OPTIONS for name in (option.hook_variable, option.hook_copy_variable))
