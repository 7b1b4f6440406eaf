"""What install and doctor say of each AuthType."""

import os
from types import SimpleNamespace

import pytest

from slurm_power.config.schema import Config
from slurm_power.setup.config_source import starter_config
from slurm_power.setup.doctor import host
from slurm_power.setup.doctor.host import credential_problem
from slurm_power.wire import munge, tokens
from slurm_power.wire.tokens import CredentialError
from tests.setup.test_slurm_files import site_with


@pytest.mark.parametrize(
    ("settings", "munge_socket", "step"),
    [
        ({"AuthType": "auth/slurm", "AuthInfo": "disable_sack"}, None, "start sackd"),
        ({"AuthType": "auth/slurm"}, "/old", "take it out of [slurm]"),
        ({"AuthType": "auth/munge", "AuthInfo": "socket=/new"}, None, 'set munge_socket = "/new"'),
        ({"AuthType": "auth/none"}, None, "run munged on every host"),
    ],
)
def test_a_host_where_users_have_no_credential_gets_the_next_step(tmp_path, monkeypatch, settings, munge_socket, step):
    def absent(*_):
        raise CredentialError

    monkeypatch.setattr(tokens, "RUN", tmp_path)
    monkeypatch.setattr(munge, "seal", absent)
    config = Config(paths={"key": tmp_path / "key"}, slurm={"munge_socket": munge_socket})
    message, fix = credential_problem(site_with(tmp_path, **settings), config)
    assert (settings["AuthType"] in message, fix[: len(step)]) == (True, step)


def test_a_socket_left_in_authinfo_does_not_keep_an_auth_slurm_cluster_to_munge(tmp_path):
    settings = {"SlurmctldHost": "ctl", "AuthInfo": "socket=/old"}
    assert "/old" in starter_config(site_with(tmp_path, AuthType="auth/munge", **settings))
    assert "/old" not in starter_config(site_with(tmp_path, AuthType="auth/slurm", **settings))


@pytest.mark.parametrize(
    ("name", "content", "mode"),
    [
        ("slurm.key", b"k" * 32, 0o644),
        ("slurm.key", b"", 0o600),
        ("slurm.jwks", b'{"keys": [{"k": "a2tra2tra2tra2tra2tra2tra2tr", "exp": 1}]}', 0o600),
        ("slurm.jwks", b'{"keys": [{"k": "a2tra2tra2tra2tra2tra2tra2tr"},]}', 0o600),
    ],
    ids=["open to others", "empty", "expired", "a stray comma"],
)
def test_doctor_does_not_call_a_useless_key_file_missing(tmp_path, monkeypatch, name, content, mode):
    (tmp_path / name).write_bytes(content)
    (tmp_path / name).chmod(mode)
    monkeypatch.setenv("SLURM_SACK_SOCKET", str(tmp_path / "sack.socket"))
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr(host, "ask", lambda *_: {})
    config = Config(paths={"key": tmp_path / "key"}, slurm={"conf": tmp_path / "slurm.conf"})
    context = SimpleNamespace(config=config, site=site_with(tmp_path, AuthType="auth/slurm"), roles=["controller"])
    (result,) = host.check_credentials(context)
    assert f"{tmp_path / name} holds no key that can be used" in result.message
