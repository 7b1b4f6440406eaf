"""`slurm-power node` and `release`."""

import io
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from slurm_power.cli.options import config_option, given_config, json_option, nodes_argument
from slurm_power.cli.output import JSON_SCHEMA, Table, print_json
from slurm_power.errors import SlurmPowerError
from slurm_power.text import printable
from slurm_power.units import format_instant
from slurm_power.wire.limits import MAX_EVENTS

if TYPE_CHECKING:
    from slurm_power.config.schema import Config
    from slurm_power.wire.messages import WatchdogRequest

_EVENTS_SHOWN = 10


def _ask_watchdog(config: "Config", request: "WatchdogRequest") -> dict[str, Any]:
    """Ask each controller in turn, until one's watchdog is not a standby."""
    from slurm_power.wire.rpc import ask

    controller = config.controller
    for first in range(len(controller.hosts)):
        response = ask("the watchdog", controller.hosts[first:], controller.control_port, config, request)
        if not response.get("is_standby"):
            return response
    raise SlurmPowerError("every watchdog that answers is a standby; see `scontrol ping`, and try again")


def _stages(times_s: dict[str, Any]) -> str:
    stages = ((name[:-2], seconds) for name, seconds in times_s.items() if name.endswith("_s") and seconds is not None)
    return ", ".join(f"{name} {seconds:.1f} s" for name, seconds in stages)


def _incident_lines(incident: dict[str, Any]) -> Iterator[tuple[str, object]]:
    lines = f" ({incident['count']:,} lines)" if incident["count"] > 1 else ""
    yield "Fault", f"{incident['summary']}{lines}, at {format_instant(incident['time'])}; event {incident['event']}"
    if incident["gpu_uuid"]:
        yield "GPU", "{gpu_index} at {pci}, serial {gpu_serial}, {gpu_uuid}".format_map(incident)
    yield "Evidence", incident["evidence"]
    yield "Also", "; ".join(incident["also"])
    yield "After it", _stages(incident["stages"])
    for job in incident["jobs"]:
        outcome = f"{job['fate']} on {job['nodes']}" if job["nodes"] else job["fate"]
        yield "Job", "; ".join(filter(None, (f"{job['job']} {outcome}", job["why"], _stages(job))))
    yield "Advice", incident["advice"]
    yield "Next", incident["next"]
    yield "Way back", incident["way_back"]


def _lines(view: dict[str, Any]) -> Iterator[tuple[str, object]]:
    yield "Node", f"{view['node']}, {'+'.join(view['states'])}; the watchdog's mode is {view['mode']}"
    yield "Reason", view["reason"]
    if view["agent_age_s"] is None:
        yield "Agent", "not heard; on the node: systemctl status slurm-power-agent"
    else:
        checks = "its checks pass" if view["is_checked"] else "its checks have not all finished"
        found = f"it sees {', '.join(view['faults'])}" if view["faults"] else checks
        yield "Agent", f"heard {view['agent_age_s']:.0f} s ago; {found}"
    yield "Waived", view["waived"] and f"{', '.join(view['waived'])}, since an admin returned it so"
    yield "Drains", f"{view['strikes']} in the last 30 days"
    if view["incident"]:
        yield from _incident_lines(view["incident"])


def _write_bundle(view: dict[str, Any], collections: list[dict[str, Any]]) -> Path:
    import tarfile

    files = {"node.json": json.dumps({"schema": JSON_SCHEMA, **view}, indent=1)}
    files["summary.txt"] = "".join(f"{label}: {printable(str(text))}\n" for label, text in _lines(view) if text)
    for diagnostics in collections:
        folder = format_instant(diagnostics["time"]).replace(":", "")
        for name, text in diagnostics["files"].items():
            files[f"{folder}/{name.replace('/', '_').lstrip('.')}"] = text
    stem = f"{view['node']}-{format_instant(time.time()).replace(':', '')}"
    path = Path(f"{stem}.tar.gz")
    # Root's alone, since a kernel log names other people's processes.
    with (
        open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file,
        tarfile.open(fileobj=file, mode="w:gz") as archive,
    ):
        for name, text in files.items():
            data, entry = text.encode(), tarfile.TarInfo(f"{stem}/{name}")
            entry.size, entry.mtime = len(data), time.time()
            archive.addfile(entry, io.BytesIO(data))
    return path


def _view(config: "Config", name: str, bundle: bool) -> dict[str, Any]:
    from slurm_power.recorder.client import ask_events
    from slurm_power.wire.messages import EventsQuery, NodeQuery

    view = _ask_watchdog(config, NodeQuery(node=name, with_evidence=bundle))
    diagnostics, view["events"] = view.pop("dossiers", []), []
    try:
        query = EventsQuery(nodes=name, limit=MAX_EVENTS if bundle else _EVENTS_SHOWN)
        view["events"] += ask_events(config, query)["events"]
    except SlurmPowerError as error:
        click.echo(f"slurm-power: its events are left out: {error}", err=True)
    if bundle:
        view["bundle"] = str(_write_bundle(view, diagnostics).resolve())
        if not diagnostics:
            click.echo(f"slurm-power: {name}'s agent has sent no logs, since it has found no fault", err=True)
    return view


def _print_view(view: dict[str, Any]) -> None:
    for label, text in _lines(view):
        if text:
            click.echo(f"{label:10}{printable(str(text))}")
    if events := view["events"]:
        click.echo()
        rows = ((format_instant(e["time"]), e["kind"], e["job"], e["event"], e["summary"]) for e in events)
        Table(("TIME", "KIND", "JOB", "EVENT", "SUMMARY")).print(rows)


@click.command()
@nodes_argument
@click.option("--bundle", is_flag=True, help="Write the evidence for the vendor to a .tar.gz in this folder.")
@json_option
@config_option
def node(nodes: list[str], bundle: bool, as_json: bool) -> None:
    """Show a node's health, its open incident and its last events.

    NODES is a name or a hostlist. With --json, several nodes come as a list under `nodes`.
    """
    from slurm_power.config.load import load_contact

    config = load_contact(given_config())
    views = (_view(config, name, bundle) for name in nodes)
    if as_json:
        print_json(next(views) if len(nodes) == 1 else {"nodes": list(views)})
        return
    for number, view in enumerate(views):
        if bundle:
            click.echo(f"Wrote {view['bundle']}. Its logs may name users' processes, so read it before you send it.")
        else:
            if number > 0:
                click.echo()
            _print_view(view)


@click.command()
@nodes_argument
@click.option("--force", is_flag=True, help="Even if a check still fails.")
@click.option("--new-baseline", is_flag=True, help="Take the parts that it has now as all that it should have.")
@json_option
@config_option
def release(nodes: list[str], force: bool, new_baseline: bool, as_json: bool) -> None:
    """Return nodes that the watchdog drained to service, and wipe their record of drains."""
    from slurm_power.config.load import load_contact
    from slurm_power.wire.messages import ReleaseRequest
    from slurm_power.wire.rpc import BusyError, NoResponseError

    config = load_contact(given_config())
    released, refusals = [], []
    for name in nodes:
        request = ReleaseRequest(node=name, force=force, new_baseline=new_baseline)
        try:
            try:
                released.append(_ask_watchdog(config, request))
            except (NoResponseError, BusyError):  # The watchdog needs one of Slurm's timeouts to find slurmctld gone.
                released.append(_ask_watchdog(config, request))
        except SlurmPowerError as error:
            if str(error) in refusals:
                break  # It is not about one node.
            refusals.append(str(error))
    if as_json:
        print_json({"nodes": released})
    else:
        for result in released:
            state = "is back in service" if result["is_returned"] else "had no drain of the watchdog's"
            if result.get("is_waiting"):
                state = "returns to service once Slurm answers and the watchdog is not paused"
            baseline = " It gets a new baseline." if new_baseline else ""
            click.echo(f"{result['node']} {state}. Drains wiped from its record: {result['strikes']}.{baseline}")
    if refusals:
        raise SlurmPowerError("\n".join(refusals))
