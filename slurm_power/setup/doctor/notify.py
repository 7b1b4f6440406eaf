"""Checks of the targets of notifications. They send nothing."""

import os
from collections.abc import Iterator

from slurm_power.config.notify import Notify
from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.recorder.notify.address import read_address
from slurm_power.recorder.notify.kinds import kind_mistakes
from slurm_power.recorder.notify.outbox import outbox, outbox_folder
from slurm_power.setup.doctor.results import CheckContext, CheckResult, fault, skipped, split_fix, warning


def _check_secrets(target: Notify) -> Iterator[CheckResult]:
    try:
        address = read_address(target)
    except SlurmPowerError as error:
        yield fault(*split_fix(f"{target.name}: {error}"))
        return
    files = [path for path in (target.url_file, target.routing_key_file, target.token_file) if path]
    for path in files:
        if (uid := path.stat().st_uid) not in (0, os.geteuid()):
            yield fault(f"{target.name}: {path} belongs to uid {uid}, who can read and change it", f"chown root {path}")
    if files and not address.url.lower().startswith("https:"):
        yield warning(f"{target.name}: its secret is sent unencrypted", "use an https:// URL")


def inspect_targets(config: Config) -> Iterator[CheckResult]:
    for target in config.notify:
        yield from _check_secrets(target)
        yield from (fault(*split_fix(f"{target.name}: {mistake}")) for mistake in kind_mistakes(target))
        if trouble := outbox(outbox_folder(config), target).load().trouble:
            yield warning(*split_fix(f"{target.name}: the last message failed: {trouble}"))


def check_targets(context: CheckContext) -> Iterator[CheckResult]:
    if not context.config.notify:
        yield skipped("the config has no [[notify]] table")
    elif not {"recorder", "pager"}.intersection(context.daemons) or not context.is_privileged:
        yield skipped("root reads their secrets, on the controllers")
    else:
        yield from inspect_targets(context.config)
