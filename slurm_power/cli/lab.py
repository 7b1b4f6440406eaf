"""`slurm-power lab`. Its commands import what they use, since `train` and `gpus` start often."""

import shlex
import time

import click

from slurm_power.cli.options import json_option, nodes_argument, noheader_option, parsable_option
from slurm_power.cli.output import Table, print_json
from slurm_power.lab.board import read_gpus
from slurm_power.lab.hardware import KINDS, write_log
from slurm_power.lab.layout import GRES_LAYOUTS, MAX_GPUS, MAX_NODES, Lab, Spec
from slurm_power.lab.needs import own_command


@click.group()
def lab() -> None:
    """A private, real Slurm with emulated GPUs and meters.

    It lives in $SLURM_POWER_LAB, or else under your cache folder. Several can run side by side.
    """


@lab.command()
@click.option("--nodes", type=click.IntRange(1, MAX_NODES), default=4, show_default=True)
@click.option("--gpus", type=click.IntRange(1, MAX_GPUS), default=4, show_default=True, help="Per node.")
@click.option("--mode", type=click.Choice(("off", "observe", "enforce"), case_sensitive=False), default="enforce")
@click.option(
    "--gres",
    "gres_layouts",
    type=click.Choice(GRES_LAYOUTS),
    multiple=True,
    default=("pci",),
    help="How gres.conf lists a node's GPUs. Repeat it to give the nodes different layouts in turn.",
)
@click.option("--no-tree", is_flag=True, help="No power tree, and so no leases: per-job caps alone.")
@click.option("--no-fence", is_flag=True, help="No BMCs, and so no [[fence]] in the config.")
def up(nodes: int, gpus: int, mode: str, gres_layouts: tuple[str, ...], no_tree: bool, no_fence: bool) -> None:
    """Start a new lab."""
    from slurm_power.lab.cluster import running

    began_s = time.monotonic()
    spec = Spec(
        nodes=nodes,
        gpus=gpus,
        mode=mode,
        gres_layouts=gres_layouts,
        has_tree=not no_tree,
        has_fence=not no_fence,
        has_web=True,
    )
    with running(Lab(), spec, keep=True) as started:
        click.echo(f"The lab is up in {started.folder} after {time.monotonic() - began_s:.1f} s. To use it:")
        click.echo(f'    eval "$({own_command()} lab env)"')
        click.echo(f"Its web page is at {started.web_url}")


@lab.command()
def down() -> None:
    """Stop the lab and all its jobs. Its logs stay."""
    from slurm_power.lab import cluster

    click.echo("The lab is down." if cluster.down(Lab()) else "The lab was not up.")


@lab.command()
def env() -> None:
    """Print the export lines that point a shell at the lab."""
    for name, value in Lab().require_up().environment().items():
        click.echo(f"export {name}={shlex.quote(value)}")


@lab.command()
@click.option(
    "--steps",
    type=click.IntRange(1, 10_000_000),
    default=3000,
    show_default=True,
    help="0.1 s each at full power.",
)
def train(steps: int) -> None:
    """A synchronous job to run under srun; it checkpoints and resumes."""
    from slurm_power.lab.train import Rank

    Rank(Lab()).train(steps)


@lab.command()
@noheader_option
@parsable_option
@json_option
def gpus(noheader: bool, parsable: bool, as_json: bool) -> None:
    """Read the emulated GPUs themselves, not through the agents."""
    found = read_gpus(Lab().require_up())
    columns = ("node", "index", "minor", "limit_w", "draw_w", "state")
    if as_json:
        print_json({"gpus": found})
    else:
        table = Table([column.upper() for column in columns], noheader=noheader, parsable=parsable)
        table.print([gpu[column] for column in columns] for gpu in found)


def _lab_with(nodes: list[str]) -> Lab:
    """A wrong name is refused before any node is touched."""
    own = Lab().require_up().require_own()
    for node in nodes:
        own.node_dir(node)
    return own


@lab.command(epilog="\b\nKinds:\n" + "\n".join(f"  {kind:14} {meaning}" for kind, meaning in KINDS.items()))
@nodes_argument
@click.argument("kind", metavar="KIND", type=click.Choice(list(KINDS), case_sensitive=False))
@click.option("--gpu", "index", type=int, help="The GPU's index. Default: the first that is at work, else 0.")
def fault(nodes: list[str], kind: str, index: int | None) -> None:
    """Break a node's emulated hardware."""
    from slurm_power.lab.faults import inject

    own = _lab_with(nodes)
    for node in nodes:
        hit = inject(own, node, kind, index)
        click.echo(f"{node}{'' if hit is None else f' gpu{hit}'}: {KINDS[kind]}.")


@lab.command()
@nodes_argument
def repair(nodes: list[str]) -> None:
    """Mend a node's hardware, and boot it if it is off. The watchdog then returns it to service."""
    from slurm_power.lab import faults

    own = _lab_with(nodes)
    for node in nodes:
        faults.repair(own, node)
        click.echo(f"{node} is repaired; `slurm-power node {node}` follows its way back into service.")


@lab.command(context_settings={"ignore_unknown_options": True})
@nodes_argument
@click.argument("line")
def log(nodes: list[str], line: str) -> None:
    """Append LINE to a node's emulated kernel log."""
    own = _lab_with(nodes)
    for node in nodes:
        write_log(own, node, line)


@lab.command()
@click.argument("name")
def kill(name: str) -> None:
    """kill -9 a daemon.

    NAME is dimmerd, watchdog, prioritizer, recorder, web, slurmctld, munged, agent:NODE or slurmd:NODE.
    """
    from slurm_power.lab.cluster import tell_keeper

    tell_keeper(Lab(), "kill", name)
    click.echo(f"{name} is dead.")


@lab.command()
@click.argument("name")
def start(name: str) -> None:
    """Start a daemon again. A node that is off boots."""
    from slurm_power.lab import cluster

    cluster.start(Lab(), name)
    click.echo(f"{name} is running.")
