"""`slurm-power install` and `uninstall`."""

import os
import tempfile
from pathlib import Path
from typing import Any

import click

from slurm_power.cli.manuals import manual_files
from slurm_power.cli.options import Parsed, config_option, given_config, json_option
from slurm_power.cli.output import print_json
from slurm_power.config.location import DEFAULT_PATH, find_config
from slurm_power.config.types import check_name
from slurm_power.errors import SlurmPowerError
from slurm_power.setup import slurm_files, systemd
from slurm_power.setup.bundle import IMAGE_VENV, Bundle
from slurm_power.setup.doctor.host import credential_problem
from slurm_power.setup.files import HOST_ROOT
from slurm_power.setup.install import InstallPlan, UnfinishedError, apply_plan, bundle_this_host, plan_host, plan_image
from slurm_power.setup.layout import ROLES, InstallLayout, Role
from slurm_power.setup.uninstall import Uninstaller

_FOLDER = click.Path(path_type=Path, exists=True, file_okay=False, resolve_path=True)
_dry_run_option = click.option("--dry-run", is_flag=True, help="Show what would change, without changing anything.")
_root_option = click.option("--root", type=_FOLDER, metavar="DIR", help="Work on the node image in DIR, not this host.")


def _layout(root: Path | None, dry_run: bool) -> InstallLayout:
    if root and root != HOST_ROOT:
        return InstallLayout(config=DEFAULT_PATH, root=root)
    if os.geteuid() and not dry_run:
        raise SlurmPowerError("this changes system files; run it as root, or try --dry-run")
    return InstallLayout(config=find_config(given_config()))


def _print_next_steps(plan: InstallPlan, missing: list[slurm_files.MissingLine]) -> None:
    if plan.is_slurm_down:
        click.echo("slurmctld does not answer, so this went by Slurm's settings at the last install.")
    if daemons := plan.daemons_to_start_by_hand:
        click.echo(f"systemd is not running here, so start or restart these yourself: slurm-power {', '.join(daemons)}")
    if problem := credential_problem(plan.site, plan.config):
        click.echo(f"{'; '.join(problem)}.")
    if "node" in plan.roles and plan.changes:
        click.echo("Stop the agent before you unload the driver or change MIG. Reset GPUs with `slurm-power reset`.")
    for file in dict.fromkeys(each.file for each in missing):
        click.echo(f"\nAdd to {file}:" + "".join(f"\n    {each.line}" for each in missing if each.file == file))
    if missing:
        click.echo("\nAdd them once every host is installed, GPU or not. Then restart slurmctld and the slurmds.")
    click.echo("`slurm-power doctor` checks the result.")


def _apply_and_report(plan: InstallPlan, dry_run: bool, as_json: bool) -> None:
    """Apply the plan. The files written and the lines to add are printed even if a unit does not start."""
    started, failure = [], None
    if systemd.manages(plan.layout):
        started = list(plan.units) if plan.must_restart else systemd.inactive_units(plan.units)
    try:
        if not dry_run:
            apply_plan(plan)
    except UnfinishedError as error:
        failure = error
    paths = (IMAGE_VENV if item.path.is_relative_to(IMAGE_VENV) else item.path for item in plan.changes)
    missing = [] if plan.is_slurm_down else slurm_files.missing_lines(plan.site, plan.config, plan.layout, plan.roles)
    report: dict[str, Any] = {
        "changed": bool(plan.changes or plan.obsolete or plan.libraries or started),
        "written": list(map(str, dict.fromkeys(paths))),
        "removed": list(map(str, plan.obsolete)),
        "started": started,
        "start_by_hand": plan.daemons_to_start_by_hand,
        "roles": plan.roles,
        "mode": plan.config.mode,
        "slurm_answered": not plan.is_slurm_down,
        "lines_to_add": [{"file": each.file, "line": each.line} for each in missing],
        "error": str(failure) if failure else None,
    }
    if as_json:
        print_json(report)
    else:
        actions = [("Would write", "Wrote", report["written"]), ("Would remove", "Removed", plan.obsolete)]
        if not failure:
            actions += [("Would start", "Started", started), ("Would add", "Added", plan.libraries)]
        for would, did, names in actions:
            click.echo("".join(f"{would if dry_run else did} {name}\n" for name in names), nl=False)
        outcome = "Nothing was written" if dry_run else "Installed"
        if failure or not report["changed"]:
            outcome = "Not finished" if failure else "Nothing changed"
        click.echo(f"{outcome}. Roles: {', '.join(plan.roles)}. Mode: {plan.config.mode}.")
        if plan.layout.root == HOST_ROOT:
            _print_next_steps(plan, missing)
        else:
            click.echo("The image holds no key. Each node fetches it from the controller when its agent first starts.")
    if failure:
        raise failure


@click.command()
@click.argument("roles", metavar="[controller|node|login]...", nargs=-1, type=click.Choice(ROLES, case_sensitive=False))
@_dry_run_option
@_root_option
@click.option("--node", type=Parsed("name", check_name), help="Give Slurm's name for this node, if not the host's.")
@click.option("--bundle", type=_FOLDER, metavar="DIR", help="With --root, take all files from the bundle in DIR.")
@click.option(
    "--make-bundle",
    "new_bundle",
    type=click.Path(path_type=Path, file_okay=False),
    metavar="DIR",
    help="Install nothing, but write a bundle for images into DIR, from this host's Slurm, Python and config.",
)
@json_option
@config_option
def install(
    roles: tuple[Role, ...],
    dry_run: bool,
    root: Path | None,
    node: str | None,
    bundle: Path | None,
    new_bundle: Path | None,
    as_json: bool,
) -> None:
    """Install the hooks, plugin, filter, systemd units, config, key, man pages and completion scripts.

    If you name no role, the host gets the roles that Slurm's config gives it. Roles add to those of earlier
    installs. The command never edits Slurm's files or yours. It prints the lines that you must add to them instead.
    Run it again after you upgrade slurm-power or Slurm.
    """
    if new_bundle and (dry_run or root or bundle or as_json):
        raise click.UsageError("--make-bundle takes no --dry-run, --root, --bundle or --json")
    if node and (root or new_bundle):
        raise click.UsageError("--node names one host, and an image serves many; leave it out")
    if bundle and root in (None, HOST_ROOT):
        raise click.UsageError("--bundle is for an image; add --root DIR")
    host = InstallLayout(config=find_config(given_config()))
    if new_bundle:
        bundle_this_host(host, new_bundle.absolute())
        click.echo(f"Wrote the bundle {new_bundle}. It holds no key. Next: install --root DIR --bundle {new_bundle}")
        return
    layout = _layout(root, dry_run)
    manuals = [] if layout.packaged_command else manual_files(layout.share)
    with tempfile.TemporaryDirectory() as scratch:
        if layout.root == HOST_ROOT:
            plan = plan_host(layout, roles, node, manuals)
        else:
            if not bundle:
                bundle_this_host(host, Path(scratch))
            plan = plan_image(layout, list(roles), Bundle(bundle or Path(scratch)), manuals)
    _apply_and_report(plan, dry_run, as_json)


@click.command()
@_dry_run_option
@_root_option
@click.option("--release-caps", is_flag=True, help="Also lift the safe caps. Nothing then protects the power panels.")
@click.option("--purge", is_flag=True, help="Also delete the config, the cluster key and the history.")
@click.option("--force", is_flag=True, help="Go on if Slurm is down or still names our files, and list what is left.")
@config_option
def uninstall(dry_run: bool, root: Path | None, release_caps: bool, purge: bool, force: bool) -> None:
    """Remove slurm-power from this host or from an image.

    The command refuses to run while Slurm's files still name ours. It lifts the caps of running jobs, and clears the
    site factors and reservations that slurm-power set. Nodes that the watchdog drained stay drained, and are listed.
    """
    Uninstaller(_layout(root, dry_run), click.echo, dry_run, release_caps, purge, force).run()
