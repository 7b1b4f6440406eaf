"""`slurm-power doctor`."""

import os
import socket
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from slurm_power.cli.options import Parsed, config_option, given_config, json_option
from slurm_power.cli.output import print_json
from slurm_power.config.location import DEFAULT_PATH, find_config
from slurm_power.errors import SlurmPowerError
from slurm_power.slurm.hostlist import check_name
from slurm_power.text import printable

if TYPE_CHECKING:
    from slurm_power.setup.doctor.results import CheckResult

_COLOURS = {"ok": "green", "warning": "yellow", "fault": "red"}


def _hardware_results(path: Path, node: str | None, *, try_cap: bool) -> Iterator[tuple[str, "CheckResult"]]:
    from slurm_power.config.load import load_config, parse_config
    from slurm_power.setup.doctor.hardware import check_hardware, try_caps
    from slurm_power.setup.doctor.results import CheckResult

    is_installed = path != DEFAULT_PATH or os.path.lexists(path)
    config = load_config(path) if is_installed else parse_config("")
    # Slurm's name for a node need not be its host name, and a lab has several nodes on one host.
    agents = sorted(ledger.parent.name for ledger in config.paths.run.glob("node/*/ledger.json"))
    if try_cap and node and agents and node not in agents:  # Slurm would vouch for other GPUs than these.
        raise SlurmPowerError(f"this host is {', '.join(agents)}, not {node}, so no cap was tried; run this on {node}")
    for name in [node] if node else agents or [socket.gethostname().split(".")[0]]:
        yield "node", CheckResult("ok", f"{name}, by {path if is_installed else 'the defaults'}", "", {"node": name})
        yield from check_hardware(config, name)
        if try_cap:
            yield from (("try-cap", result) for result in try_caps(config, name))


@click.command()
@click.option("--hardware", is_flag=True, help="Instead, time this node's GPU calls and say what would drain the node.")
@click.option("--try-cap", is_flag=True, help="With --hardware, also set, read back and restore each GPU's limit.")
@click.option("--node", type=Parsed("name", check_name), help="With --hardware, give Slurm's name for this node.")
@json_option
@config_option
def doctor(hardware: bool, try_cap: bool, node: str | None, as_json: bool) -> None:
    """Check the installation, and say how to fix each problem.

    The command checks this host, and the rest of the cluster as far as it can be seen from here. It exits with
    status 1 if it finds a fault. It changes nothing unless you give --try-cap, which needs root and a node that is
    drained and empty.
    """
    if (try_cap or node) and not hardware:
        raise click.UsageError("--try-cap and --node go with --hardware; add that")
    from slurm_power.setup.doctor.run import run_checks
    from slurm_power.setup.layout import InstallLayout

    path = find_config(given_config())
    results = _hardware_results(path, node, try_cap=try_cap) if hardware else run_checks(InstallLayout(config=path))
    found = []
    for check, result in results:
        fields = {"check": check, "level": result.level, "message": result.message, "fix": result.fix}
        found.append(fields | result.json_fields)
        if not as_json:
            level = click.style(f"{result.level:8}", fg=_COLOURS.get(result.level))
            click.echo(f"{level}{check:14}{printable(result.message)}")
            if result.fix:
                click.echo(f"{'':22}fix: {printable(result.fix)}")
    counts = Counter(fields["level"] for fields in found)
    if as_json:
        print_json({"checks": found, "faults": counts["fault"], "warnings": counts["warning"]})
    else:
        click.echo(f"Faults: {counts['fault']}. Warnings: {counts['warning']}.")
    click.get_current_context().exit(1 if counts["fault"] else 0)
