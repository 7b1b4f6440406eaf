"""Whether ordinary users on this host can prove who they are. Root has keys, so its own questions do not show that."""

import os
from collections.abc import Iterator

from slurm_power.setup.credentials import credential_problem, users_signers
from slurm_power.setup.doctor.findings import CheckContext, Finding, fault, skipped, warning
from slurm_power.wire.messages import PauseRequest
from slurm_power.wire.rpc import NoAnswerError, ask
from slurm_power.wire.signers import slurm_key_file, slurm_keys


def check_credentials(patient: CheckContext) -> Iterator[Finding]:
    config, site = patient.config, patient.site
    if problem := credential_problem(site, config):
        yield fault(*problem)
        return
    if site.has_auth_slurm and "controller" in patient.roles and not os.geteuid() and not slurm_keys(config):
        harm, (path, is_set) = "so users are refused while this slurmctld is down", slurm_key_file(config)
        if os.path.exists(path):
            content = "strict JSON with a key that has not expired" if is_set else "at least 16 bytes"
            yield warning(f"{path} holds no key that can be used, {harm}", f"it needs mode 600, and {content}")
        else:
            yield warning(
                f"no slurm.key or slurm.jwks is beside {site.conf}, {harm}",
                "link it there, or give the daemons SLURM_SACK_KEY or SLURM_SACK_JWKS",
            )
    controller = config.controller
    try:
        ask(
            "the recorder",
            controller.hosts[:1],
            controller.query_port,
            config,
            PauseRequest(),
            users_signers(site, config),
        )
    except NoAnswerError:
        yield skipped("this host makes credentials, but the recorder does not answer")
