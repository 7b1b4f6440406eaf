"""`slurm-power notify`."""

import getpass
import os
from typing import Any

import click

from slurm_power.cli.options import config_option, given_config, json_option
from slurm_power.cli.output import Table, print_json
from slurm_power.config.load import load_config
from slurm_power.config.notify import Notify
from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.history.alerts import RESOLVED_BY_HAND
from slurm_power.history.records import Event
from slurm_power.history.spool import Spool
from slurm_power.recorder.notify.backlog import Backlog, backlog_file, backlog_folder
from slurm_power.text import quoted
from slurm_power.units import format_instant
from slurm_power.wire.messages import encode


def _backlog(config: Config, target: Notify) -> Backlog:
    file = backlog_file(backlog_folder(config), target)
    if not os.access(file.path, os.R_OK):
        raise SlurmPowerError(f"cannot read {file.path}; run this as root, on the host where the recorder runs")
    return file.load()


def _test(targets: list[Notify], as_json: bool) -> None:
    from slurm_power.recorder.notify.post import send_test  # Only a test needs the HTTP library.

    failures = ((target, send_test(target)) for target in targets)
    results = [{"name": t.name, "type": t.type, "error": failure and failure.cause} for t, failure in failures]
    if as_json:
        print_json({"targets": results})
    else:
        Table(("TARGET", "TYPE", "RESULT")).print((r["name"], r["type"], r["error"] or "accepted") for r in results)
    click.get_current_context().exit(1 if any(result["error"] for result in results) else 0)


def _resolve(config: Config, key: str, as_json: bool) -> None:
    if not any(key in _backlog(config, target).open for target in config.notify):
        raise SlurmPowerError(f"no open alert has the key {quoted(key)}; `slurm-power notify` lists them")
    event = Event(kind=RESOLVED_BY_HAND, summary=f"{key} was resolved by {getpass.getuser()}", details={"key": key})
    spool = Spool(backlog_folder(config).with_name("spool"))
    if not spool.put(encode(event)):
        raise SlurmPowerError(f"{key} stays open, since {spool.folder} cannot be written; fix that and try again")
    if as_json:
        print_json({"resolved": key})
    else:
        click.echo(f"The recorder will resolve {key} at every target.")


def _state(target: Notify, backlog: Backlog) -> dict[str, Any]:
    alerts = [
        {"key": a.key, "severity": a.severity, "opened_at": a.opened_at, "count": a.count, "summary": a.event.summary}
        for a in backlog.open.values()
    ]
    counts = {"waiting": backlog.waiting(), "dropped": backlog.dropped}
    return {"name": target.name, "type": target.type, **counts, "error": backlog.trouble, "open": alerts}


def _show(states: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print_json({"targets": states})
        return
    Table(("TARGET", "TYPE", "OPEN", "WAITING", "DROPPED", "ERROR")).print(
        (s["name"], s["type"], len(s["open"]), s["waiting"], s["dropped"], s["error"]) for s in states
    )
    if alerts := {alert["key"]: alert for state in states for alert in state["open"]}:
        click.echo()
        Table(("KEY", "SEVERITY", "SINCE", "SUMMARY")).print(
            (a["key"], a["severity"], format_instant(a["opened_at"]), a["summary"]) for a in alerts.values()
        )


@click.command()
@click.argument("names", metavar="[TARGET]...", nargs=-1)
@click.option("--test", is_flag=True, help="Send each target a test. PagerDuty may page for it.")
@click.option("--resolve", "key", metavar="KEY", help="End an open alert at every target.")
@json_option
@config_option
def notify(names: tuple[str, ...], test: bool, key: str | None, as_json: bool) -> None:
    """Show or test the targets of notifications.

    Run it as root on the recorder's host. A failed test exits 1.
    """
    if key is not None and (test or names):
        raise click.UsageError("--resolve goes with neither --test nor a target; give it alone")
    config = load_config(given_config())
    if not (known := [target.name for target in config.notify]):
        raise SlurmPowerError("the config has no [[notify]] table; add one, as in docs/monitoring.md")
    if unknown := [name for name in names if name not in known]:
        raise SlurmPowerError(f"no target is named {quoted(unknown[0])}; use {', '.join(known)}")
    targets = [target for target in config.notify if not names or target.name in names]
    if test:
        _test(targets, as_json)
    elif key is not None:
        _resolve(config, key, as_json)
    else:
        _show([_state(target, _backlog(config, target)) for target in targets], as_json)
