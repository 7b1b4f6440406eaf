"""`slurm-power install` and `uninstall`."""

import os
import tempfile
from collections import defaultdict
from pathlib import Path

import click

from slurm_power.cli.manuals import manual_files
from slurm_power.cli.options import Parsed, config_option, given_config, json_option
from slurm_power.cli.output import print_json
from slurm_power.config.location import DEFAULT_PATH, find_config
from slurm_power.config.types import check_name
from slurm_power.errors import SlurmPowerError
from slurm_power.setup import install as installing
from slurm_power.setup import systemd
from slurm_power.setup.bundle import IMAGE_VENV, Bundle, make_bundle
from slurm_power.setup.config_source import starter_config
from slurm_power.setup.doctor.credentials import credential_problem
from slurm_power.setup.files import HOST_ROOT
from slurm_power.setup.install import InstallPlan, UnfinishedError
from slurm_power.setup.layout import ROLES, InstallLayout, Role
from slurm_power.setup.uninstall import Uninstaller

_FOLDER = click.Path(path_type=Path, exists=True, file_okay=False, resolve_path=True)
_dry_run_option = click.option("--dry-run", is_flag=True, help="Show what would change, without changing anything.")
_root_option = click.option(
    "--root", type=_FOLDER, metavar="DIR", help="Work on the node image in DIR instead of this host."
)


def _layout(root: Path | None, dry_run: bool) -> InstallLayout:
    if root and root != HOST_ROOT:
        return InstallLayout(config=DEFAULT_PATH, root=root)
    if os.geteuid() and not dry_run:
        raise SlurmPowerError("this changes system files; run it as root, or try --dry-run")
    return InstallLayout(config=find_config(given_config()))


def _make_bundle(folder: Path) -> None:
    host = InstallLayout(config=find_config(given_config()))
    text = installing.existing_config_text(host)
    site = installing.find_site(text, host)
    make_bundle(folder, site, text or starter_config(site), installing.plugin_for(site))


def _written_paths(plan: InstallPlan) -> list[str]:
    """The files that the plan writes. An image's Python environment counts as one."""
    paths = (IMAGE_VENV if item.path.is_relative_to(IMAGE_VENV) else item.path for item in plan.changes)
    return list(map(str, dict.fromkeys(paths)))


def _daemons_to_start_by_hand(plan: InstallPlan) -> list[str]:
    return plan.daemons if plan.layout.root == HOST_ROOT and not systemd.manages(plan.layout) else []


def _has_changes(plan: InstallPlan, started: list[str]) -> bool:
    return bool(plan.changes or plan.obsolete or plan.libraries or started)


def _as_json(plan: InstallPlan, started: list[str], failure: UnfinishedError | None) -> dict[str, object]:
    return {
        "changed": _has_changes(plan, started),
        "written": _written_paths(plan),
        "removed": list(map(str, plan.obsolete)),
        "started": started,
        "start_by_hand": _daemons_to_start_by_hand(plan),
        "roles": plan.roles,
        "mode": plan.config.mode,
        "slurm_answered": not plan.is_slurm_down,
        "lines_to_add": [{"file": missing.file, "line": missing.line} for missing in plan.missing_lines],
        "error": str(failure) if failure else None,
    }


def _print_changes(plan: InstallPlan, started: list[str], dry_run: bool, has_failed: bool) -> None:
    for name in _written_paths(plan):
        click.echo(f"{'Would write' if dry_run else 'Wrote'} {name}")
    for path in plan.obsolete:
        click.echo(f"{'Would remove' if dry_run else 'Removed'} {path}")
    if started and not has_failed:
        click.echo(f"{'Would start' if dry_run else 'Started'} {', '.join(started)}")
    if plan.libraries and not has_failed:
        click.echo(f"{'Would add' if dry_run else 'Added'} the libraries {', '.join(plan.libraries)}")
    if has_failed:
        outcome = "Not finished"
    elif not _has_changes(plan, started):
        outcome = "Nothing changed"
    else:
        outcome = "Nothing was written" if dry_run else "Installed"
    click.echo(f"{outcome}. Roles: {', '.join(plan.roles)}. Mode: {plan.config.mode}.")


def _print_next_steps(plan: InstallPlan) -> None:
    if plan.layout.root != HOST_ROOT:
        click.echo("The image holds no key. Each node fetches it from the controller when its agent first starts.")
        return
    if plan.is_slurm_down:
        click.echo("slurmctld does not answer, so this went by Slurm's settings at the last install.")
    if daemons := _daemons_to_start_by_hand(plan):
        click.echo(f"systemd is not running here, so start or restart these yourself: slurm-power {', '.join(daemons)}")
    if problem := credential_problem(plan.site, plan.config):
        click.echo(f"{'; '.join(problem)}.")
    if "node" in plan.roles and plan.changes:
        click.echo(
            "The agent keeps NVML open unless every part is off. Stop it before you unload the driver or change MIG, "
            "and reset GPUs with `slurm-power reset`."
        )
    lines_by_file = defaultdict(list)
    for missing in plan.missing_lines:
        lines_by_file[missing.file].append(missing.line)
    for file, lines in lines_by_file.items():
        click.echo(f"\nAdd to {file}:" + "".join(f"\n    {line}" for line in lines))
    if lines_by_file:
        click.echo(
            "\nAdd them once every host is installed, nodes with no GPU too. Then restart slurmctld and the slurmds."
        )
    click.echo("`slurm-power doctor` checks the result.")


def _apply_and_report(plan: InstallPlan, dry_run: bool, as_json: bool) -> None:
    """Apply the plan. The files written and the lines to add are printed even if a unit does not start."""
    started, failure = plan.units_to_start(), None
    try:
        if not dry_run:
            installing.apply_plan(plan)
    except UnfinishedError as error:
        failure = error
    if as_json:
        print_json(_as_json(plan, started, failure))
    else:
        _print_changes(plan, started, dry_run, has_failed=failure is not None)
        _print_next_steps(plan)
    if failure:
        raise failure


@click.command()
@click.argument("roles", metavar="[controller|node|login]...", nargs=-1, type=click.Choice(ROLES, case_sensitive=False))
@_dry_run_option
@_root_option
@click.option(
    "--node",
    type=Parsed("name", check_name),
    help="Give Slurm's name for this node, if it differs from the host's name.",
)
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
    if new_bundle:
        _make_bundle(new_bundle.absolute())
        click.echo(f"Wrote the bundle {new_bundle}. It holds no key. Next: install --root DIR --bundle {new_bundle}")
        return
    layout = _layout(root, dry_run)
    manuals = [] if layout.packaged_command else manual_files(layout.share)
    with tempfile.TemporaryDirectory() as scratch:
        if layout.root == HOST_ROOT:
            plan = installing.plan_host(layout, roles, node, manuals)
        else:
            if not bundle:
                _make_bundle(Path(scratch))
            plan = installing.plan_image(layout, roles, Bundle.open(bundle or Path(scratch)), manuals)
    _apply_and_report(plan, dry_run, as_json)


@click.command()
@_dry_run_option
@_root_option
@click.option("--release-caps", is_flag=True, help="Also lift the safe caps. Nothing then protects the power panels.")
@click.option("--purge", is_flag=True, help="Also delete the config, the cluster key and the history.")
@click.option(
    "--force", is_flag=True, help="Continue even if Slurm is down or still names our files, and list what is left."
)
@config_option
def uninstall(dry_run: bool, root: Path | None, release_caps: bool, purge: bool, force: bool) -> None:
    """Remove slurm-power from this host or from an image.

    The command refuses to run while Slurm's files still name ours. It lifts the caps of running jobs, and clears the
    site factors and reservations that slurm-power set. Nodes that the watchdog drained stay drained, and are listed.
    """
    Uninstaller(_layout(root, dry_run), click.echo, dry_run, release_caps, purge, force).run()
