"""Checks that ordinary users on this host can prove who they are, under Slurm's AuthType.

Root signs its requests with the cluster key, so the success of root's own commands does not show that.
"""

import os
from collections.abc import Iterator

from slurm_power.config.schema import Config
from slurm_power.setup.doctor.results import CheckContext, CheckResult, fault, skipped, warning
from slurm_power.setup.site import Site
from slurm_power.wire import munge
from slurm_power.wire.messages import PauseRequest
from slurm_power.wire.rpc import NoResponseError, ask
from slurm_power.wire.tokens import CredentialError, Sack, Signer, signers, slurm_key_file, slurm_keys

_WRONG_SOCKET = "munge_socket is not that of AuthInfo"


def _user_signers(site: Site, config: Config) -> list[Signer | None]:
    """The ways in which an ordinary user can sign a request here. None stands for MUNGE."""
    if site.has_auth_slurm and not config.slurm.munge_socket:
        return [signer for signer in signers(config) if isinstance(signer, Sack)]
    return [None]


def credential_problem(site: Site, config: Config) -> tuple[str, str] | None:
    """Return why users cannot sign requests on this host, and the fix, or None if they can."""
    consequence = f"AuthType is {site.setting('AuthType')}, and users on this host cannot ask the daemons"
    available = _user_signers(site, config)
    if not available:
        return f"{consequence}, since it has no SACK socket", "start sackd here, or take disable_sack out of AuthInfo"
    if available != [None]:
        return None  # A SACK socket works: Slurm's own commands have just used it.
    try:
        munge.seal(b"", config.slurm.munge_socket)
    except CredentialError:
        if site.has_auth_slurm:
            cause, fix = "munge_socket keeps them to MUNGE", "take it out of [slurm], and restart the daemons"
        elif site.munge_socket == config.slurm.munge_socket:
            cause, fix = "no munged answers", "run munged on every host, with one key; it can run beside any AuthType"
        elif site.munge_socket:
            cause, fix = _WRONG_SOCKET, f'set munge_socket = "{site.munge_socket}" under [slurm]'
        else:
            cause, fix = _WRONG_SOCKET, "take it out of [slurm]"
        return f"{consequence}, since {cause}", fix
    return None


def check_credentials(context: CheckContext) -> Iterator[CheckResult]:
    config, site = context.config, context.site
    if problem := credential_problem(site, config):
        yield fault(*problem)
        return
    if site.has_auth_slurm and "controller" in context.roles and not os.geteuid() and not slurm_keys(config):
        consequence = "so users are refused while this slurmctld is down"
        path, is_jwks = slurm_key_file(config)
        if os.path.exists(path):
            content = "strict JSON with a key that has not expired" if is_jwks else "at least 16 bytes"
            yield warning(f"{path} holds no key that can be used, {consequence}", f"it needs mode 600, and {content}")
        else:
            yield warning(
                f"no slurm.key or slurm.jwks is beside {site.conf}, {consequence}",
                "link it there, or give the daemons SLURM_SACK_KEY or SLURM_SACK_JWKS",
            )
    hosts, port = config.controller.hosts[:1], config.controller.query_port
    try:
        ask("the recorder", hosts, port, config, PauseRequest(), _user_signers(site, config))
    except NoResponseError:
        yield skipped("this host makes credentials, but the recorder does not answer")
