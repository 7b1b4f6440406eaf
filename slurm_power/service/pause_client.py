"""Asks about pauses, from any host, of whichever daemon can answer."""

from typing import Any

from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.wire.messages import PauseRequest
from slurm_power.wire.rpc import NoAnswerError, ask


def ask_pause(config: Config, request: PauseRequest) -> dict[str, Any]:
    """Try the recorder, then each watchdog. Go on after a refusal, as only one host may have lost the shared folder."""
    controller = config.controller
    hosts, query_port, control_port = controller.hosts, controller.query_port, controller.control_port
    refusals = []
    for host, port in [(hosts[0], query_port), *((host, control_port) for host in hosts)]:
        try:
            return ask("it", [host], port, config, request)
        except NoAnswerError:
            continue
        except SlurmPowerError as error:
            refusals.append(error)
    if refusals:
        raise refusals[0]
    raise NoAnswerError(
        f"neither the recorder ({hosts[0]} port {query_port}) nor a watchdog ({', '.join(hosts)} port {control_port}) "
        "answers; check that one of them runs"
    )
