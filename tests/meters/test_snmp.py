"""Against net-snmp's own agent."""

import contextlib
import gc
import os
import socket
import threading
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_power.config.meters import SnmpPreset
from slurm_power.meters.snmp import is_trusted
from tests.meters.manual import doctor, example
from tests.meters.servers import failure, free_port, meter, read, reader, running, secret_file, until

VENDORS = "1.3.6.1.4.1"
OWN = "8072.9999.9999"  # net-snmp's range for experiments
VALUES = {
    "318.1.1.26.4.3.1.5.1": "uinteger 1234",
    "318.1.1.26.4.3.1.5.2": "uinteger 987",
    **{f"318.1.1.26.6.3.1.5.{n}": f"uinteger {n}05" for n in (1, 2, 3)},
    "318.1.1.12.1.16.0": "integer 2100",
    "318.1.1.30.2.1.1.7.1": "integer 2200",
    "534.6.6.7.3.5.1.4.0.1": "integer 2300",
    "534.6.6.7.3.3.1.4.0.1.1": "integer 10000",  # a single-phase model
    "13742.6.5.2.3.1.4.1.1.5": "uinteger 24005",
    "13742.6.3.3.4.1.7.1.1.5": "uinteger 1",
    **{f"13742.6.5.2.4.1.4.1.1.{n}.1": f"uinteger {n}250" for n in (1, 2, 3)},
    **{f"13742.6.3.3.6.1.7.1.1.{n}.1": "uinteger 3" for n in (1, 2, 3)},
    "1718.4.1.3.3.1.3.1.1": "integer 2500",
    **{f"1718.4.1.4.3.1.3.1.1.{n}": f"integer {n}50" for n in (1, 2, 3)},
    "21239.5.2.3.1.1.9.1": "uinteger 2600",
    f"{OWN}.1": "integer 4660",
    f"{OWN}.2": "octet_str 12.5",
    f"{OWN}.3": "integer 0",
    f"{OWN}.4": "integer -1",
    f"{OWN}.5": "octet_str nan",
    f"{OWN}.6": "octet_str unknown",
}
PRESETS = {
    "apc-rpdu2": (12_340, (10.5, 20.5, 30.5)),
    "apc-rpdu": (2100, None),
    "apc-easy": (2200, None),
    "eaton-epdu": (2300, None),
    "raritan-px": (2400.5, (1.25, 2.25, 3.25)),
    "servertech-pro": (2500, (1.5, 2.5, 3.5)),
    "vertiv-geist": (2600, None),
}
# By net-snmp's names, which the config takes too.
USERS = {
    "plain": ("SHA", None),
    "old": ("MD5", "DES"),
    "usual": ("SHA", "AES"),
    "sha224": ("SHA-224", "AES-192"),
    "sha256": ("SHA-256", "AES-256"),
    "reader": ("SHA-256", "AES"),
    "sha384": ("SHA-384", "AES"),
    "sha512": ("SHA-512", "AES"),
    "stretched": ("SHA", "AES-256"),
    "cisco": ("SHA", "AES-256-C"),
}


def own(number):
    return f".{VENDORS}.{OWN}.{number}"


class Agent:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port(socket.SOCK_DGRAM)
        self.secrets = {name: secret_file(folder / name, f"{name}-secret\n") for name in ("v2", "auth", "priv", "bad")}
        lines = ["rocommunity v2-secret 127.0.0.1"]
        for name, (auth, privacy) in USERS.items():
            lines.append(f"createUser {name} {auth} auth-secret {f'{privacy} priv-secret' if privacy else ''}")
            lines.append(f"rouser {name} {'priv' if privacy else 'auth'}")
        lines += [f"override .{VENDORS}.{oid} {value}" for oid, value in VALUES.items()]
        (folder / "agent.conf").write_text("\n".join(lines) + "\n")

    @contextlib.contextmanager
    def running(self):
        environment = os.environ | {"MIBS": "", "SNMP_PERSISTENT_DIR": str(self.folder / "state")}
        options = ["-f", "-C", "-c", self.folder / "agent.conf", "-Lf", self.folder / "log"]
        modules = "override,vacm_conf,usmConf"  # Others would open sockets of their own.
        with running("snmpd", *options, "-I", modules, f"udp:127.0.0.1:{self.port}", env=environment):
            until("snmpd", lambda: read(self.v2c(timeout_s=0.1)))
            yield self

    def _meter(self, keys):
        place = {} if {"preset", "amps_oids"} & set(keys) else {"oid": own(1), "scale": 1}
        return meter("snmp", **{"host": "127.0.0.1", "port": self.port, **place, **keys})

    def v2c(self, **keys):
        return self._meter({"community_file": self.secrets["v2"], **keys})

    def v3(self, user, **keys):
        auth, privacy = USERS[user]
        login = {"username": user, "auth": auth, "password_file": self.secrets["auth"]}
        if privacy:
            login |= {"privacy": privacy, "privacy_password_file": self.secrets["priv"]}
        return self._meter(login | keys)


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with Agent(tmp_path_factory.mktemp("snmpd")).running() as agent:
        yield agent


def test_doctor_reads_the_manuals_examples(agent):
    places = {'"pdu1"': f'"127.0.0.1", port = {agent.port}', '"pdu2"': f'"127.0.0.1"\nport = {agent.port}'}
    for name, secret in {"community": "v2", "auth": "auth", "privacy": "priv"}.items():
        places[f"/etc/slurm/pdu.{name}"] = str(agent.secrets[secret])
    assert doctor(example("snmp", places)) == [
        ("ok", "rack1's meter reads 12340 W, L1 10.5 A, L2 20.5 A, L3 30.5 A"),
        ("ok", "rack2's meter reads 9870 W"),
    ]


@pytest.mark.parametrize("preset", get_args(SnmpPreset))
def test_a_preset(agent, preset):
    reading, (watts, amps) = read(agent.v2c(preset=preset)), PRESETS[preset]
    assert (reading.watts, reading.amps) == (pytest.approx(watts), pytest.approx(amps))


def test_explicit_oids(agent):
    assert read(agent.v2c(host="localhost", oid=own(2), scale=1000)).watts == 12_500
    reading = read(agent.v2c(amps_oids=[own(1), own(2), own(3)], amps_scale=0.5))
    assert (reading.watts, reading.amps) == (None, (2330, 6.25, 0))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"oid": own(3)}, "reads 0 W"),
        ({"oid": own(4)}, "reads -1 W"),
        ({"oid": own(5)}, "reads nan W"),
        ({"oid": own(6)}, f"no number at {own(6)[1:]}"),
        ({"oid": own(7)}, f"no number at {own(7)[1:]}"),
        ({"amps_oids": [own(1), own(4), own(1)], "amps_scale": 1}, "reads 4660, -1, 4660 A"),
        ({"amps_oids": [own(1), own(7), own(1)], "amps_scale": 1}, "no number at"),
    ],
)
def test_what_is_no_reading(agent, keys, message):
    assert message in failure(agent.v2c(**keys))


@pytest.mark.parametrize("user", USERS)
def test_v3(agent, user):
    with reader(agent.v3(user)) as read_once:
        assert [read_once().watts, read_once().watts] == [4660, 4660]


def test_a_wrong_login_is_named_and_not_repeated(agent, tmp_path):
    bad = agent.secrets["bad"]
    for settings, message in [
        (agent.v2c(community_file=bad, timeout_s=0.2), "the community"),
        (agent.v3("usual", password_file=bad), "refuses the login"),
        (agent.v3("usual", username="nobody"), "refuses the login"),
        (agent.v3("usual", privacy_password_file=bad, timeout_s=0.2), "privacy and its password"),
        (agent.v3("plain", username="usual"), "refuses the login"),
        (agent.v3("usual", password_file=secret_file(tmp_path / "short", "-secret")), "under 8 characters"),
    ]:
        found = failure(settings)
        assert message in found
        assert "-secret" not in found


def test_v3_outlasts_a_restart_of_the_agent_and_leaks_no_socket(tmp_path):
    agent = Agent(tmp_path)
    with reader(agent.v3("usual", timeout_s=0.3)) as read_once:
        open_files = []
        for _ in range(3):
            with agent.running():
                assert until("a reading", read_once).watts == 4660
            gc.collect()
            open_files.append(len(os.listdir("/proc/self/fd")))
        assert open_files[-1] <= open_files[0]


@contextlib.contextmanager
def noisy_line(port):
    """Passes datagrams on, with 4660 turned into 257."""
    with socket.socket(type=socket.SOCK_DGRAM) as near, socket.socket(type=socket.SOCK_DGRAM) as far:

        def relay():
            while (request := near.recvfrom(8192))[0]:
                far.send(request[0])
                near.sendto(far.recv(8192).replace(b"\x02\x02\x12\x34", b"\x02\x02\x01\x01"), request[1])

        near.bind(("127.0.0.1", 0))
        far.connect(("127.0.0.1", port))
        (thread := threading.Thread(target=relay, daemon=True)).start()
        yield near.getsockname()[1]
        near.sendto(b"", near.getsockname())
        thread.join()


def test_v3_refuses_a_reply_that_changed_on_the_way(agent):
    with noisy_line(agent.port) as port:
        assert read(agent.v2c(port=port)).watts == 257
        assert read(agent.v3("plain", port=port, oid=own(2))).watts == 12.5
        assert "not signed with our key" in failure(agent.v3("plain", port=port, timeout_s=1))


def ber(tag, *parts):
    return bytes([tag, sum(map(len, parts))]) + b"".join(parts)


def v3_message(signature, pdu_tag):
    number, text = ber(2, b"\x03"), ber(4, b"text")
    security = ber(4, ber(0x30, text, number, number, text, ber(4, signature), ber(4)))
    return ber(0x30, number, ber(0x30), security, ber(0x30, text, ber(4), ber(pdu_tag)))


def test_only_a_report_may_be_unsigned():
    assert is_trusted(v3_message(b"", 0xA8), "sha1", b"key")
    assert not is_trusted(v3_message(b"", 0xA2), "sha1", b"key")
    assert not any(is_trusted(v3_message(bytes([byte]), 0xA2), "sha1", b"key") for byte in range(256))


@given(st.integers(0, 70), st.binary(max_size=6), st.integers(0, 70))
def test_a_damaged_datagram_is_refused(at, junk, resume):
    message = v3_message(bytes(12), 0xA2)
    assert not is_trusted(message[:at] + junk + message[resume:], "sha1", b"key")
