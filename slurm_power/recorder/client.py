"""Sends queries to the recorder, from any host and as any user."""

import time
from typing import Any

import msgspec

from slurm_power.config.schema import Config
from slurm_power.recorder.status.model import NODES_EVERY_S, Overview
from slurm_power.wire import messages
from slurm_power.wire.messages import EventsQuery, OverviewQuery, PowerQuery, RecorderRequest, WireError
from slurm_power.wire.rpc import ask

_PageQuery = OverviewQuery | EventsQuery | messages.SeriesQuery


def ask_recorder(config: Config, question: RecorderRequest) -> dict[str, Any]:
    controller = config.controller
    return ask("the recorder", controller.hosts[:1], controller.query_port, config, question)


def ask_job(config: Config, job: str) -> dict[str, Any]:
    return ask_recorder(config, messages.JobQuery(job))


def ask_events(config: Config, query: EventsQuery) -> dict[str, Any]:
    return ask_recorder(config, query)


def ask_power(config: Config, query: PowerQuery) -> dict[str, Any]:
    return ask_recorder(config, query)


def ask_liveness(config: Config) -> dict[str, Any]:
    return ask_recorder(config, messages.LivenessQuery())


def ask_for_page(config: Config, query: _PageQuery, *, as_anyone: bool) -> dict[str, Any]:
    """For the web page. With `as_anyone`, the answer has only what every user may see."""
    return ask_recorder(config, messages.AnonymousQuery(query) if as_anyone else query)


def ask_overview(config: Config) -> Overview:
    """The first query after a quiet time makes the recorder poll Slurm, so wait a little for the fresh node states."""
    for pause_s in (0, 0.1, 0.3, 0.6):
        time.sleep(pause_s)
        overview = read_overview(ask_recorder(config, OverviewQuery()))
        if overview.slurm.error or (overview.slurm.age_s or 0) <= NODES_EVERY_S + 1:
            break
    return overview


def read_overview(answer: dict[str, Any]) -> Overview:
    try:
        return msgspec.convert(answer, Overview)
    except msgspec.ValidationError as error:
        raise WireError(f"the recorder's overview cannot be read ({error}); compare the hosts' versions") from None
