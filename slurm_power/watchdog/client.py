"""Asks the acting watchdog, from any host and as any user."""

from typing import Any

from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.wire.messages import ReleaseRequest, WatchdogQuestion
from slurm_power.wire.rpc import BusyError, NoAnswerError, ask


def ask_watchdog(config: Config, question: WatchdogQuestion) -> dict[str, Any]:
    controller = config.controller
    for first in range(len(controller.hosts)):
        hosts = controller.hosts[first:]
        answer = ask("the watchdog", hosts, controller.control_port, config, question)
        if not answer.get("is_standby"):
            return answer
    raise SlurmPowerError("every watchdog that answers is a standby; see `scontrol ping`, and try again")


def ask_release(config: Config, request: ReleaseRequest) -> dict[str, Any]:
    """It takes the watchdog one of Slurm's timeouts to find slurmctld gone, which may be as long as we wait."""
    try:
        return ask_watchdog(config, request)
    except (NoAnswerError, BusyError):
        return ask_watchdog(config, request)
