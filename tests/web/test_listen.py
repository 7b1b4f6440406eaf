import grp
import os
import socket
import stat
from pathlib import Path

import pytest
from click.testing import CliRunner

from slurm_power.cli.web import web
from slurm_power.errors import SlurmPowerError
from slurm_power.web.listen import Address, is_exposed, listening, parse_listen


def test_a_port_alone_and_the_default_are_on_loopback():
    default = next(option.default for option in web.params if option.name == "address")
    assert {parse_listen(text).host for text in ("80", ":80", default)} == {"127.0.0.1"}
    assert (parse_listen("[::1]:80"), parse_listen("unix:/run/x")) == (("[::1]", 80), Path("/run/x"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--listen", "70000"], "give a port up to 65535"),
        (["--listen", "http://localhost:80/"], "is no address"),
        (["--allow-host", "https://power.example.org"], "give one like power.example.org"),
        (["--show-private"], "--show-private needs --listen PATH"),
        (["--socket-group", "www-data"], "add --listen PATH"),
    ],
)
def test_wrong_options_are_explained(arguments, words):
    result = CliRunner().invoke(web, arguments)
    assert (result.exit_code, words in result.output) == (2, True)


def test_a_port_in_use_is_named():
    with listening(Address("127.0.0.1", 0)) as first:
        assert not is_exposed(first)
        with pytest.raises(SlurmPowerError, match="already in use; give another place"):
            listening(Address(*first.getsockname())).__enter__()


def test_a_socket_is_its_owners_alone_and_replaces_only_an_abandoned_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A socket's path must be short.
    path = Path("web.sock")
    with socket.socket(socket.AF_UNIX) as killed:
        killed.bind(str(path))
    with listening(path):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        with pytest.raises(SlurmPowerError, match="already in use"):
            listening(path).__enter__()
    with listening(path, grp.getgrgid(os.getegid()).gr_name):
        assert stat.S_IMODE(path.stat().st_mode) == 0o660
    with pytest.raises(SlurmPowerError, match="not a group of this user"):
        listening(path, "no such group").__enter__()
    assert not path.exists()
    path.write_text("mine")
    with pytest.raises(SlurmPowerError, match="cannot listen"):
        listening(path).__enter__()
    assert path.read_text() == "mine"
