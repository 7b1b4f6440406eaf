import socket

import pytest

from slurm_power.config.load import ConfigError, parse_config
from tests.fence.fences import failure, fenced, table

COMMANDS = {"off_command": ["off", "%n"], "status_command": ["status", "%n"]}


def test_each_node_gets_its_own_table_with_its_name_filled_in():
    config = parse_config(
        table("Redfish", "a[1-2]", url="https://%n-bmc", tls_name="%n.bmc", ca_file="/ca/%n.pem")
        + table("fence-agent", "b[1-2]", program="fence_apc", options={"ip": "pdu", "plug": "%n", "ssh": True})
    )
    redfish = config.fence_of("a2").for_node("a2")
    assert (redfish.url, redfish.tls_name, str(redfish.ca_file)) == ("https://a2-bmc", "a2.bmc", "/ca/a2.pem")
    assert config.fence_of("b1").for_node("b1").options == {"ip": "pdu", "plug": "b1", "ssh": "1"}
    assert config.fence_of("c1") is None


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (table("redfish", "a[1-2]", url="https://bmc"), "a1 and a2 would share one power switch"),
        (table("redfish", "a[1-2]", url="https://bmc/redfish/v1/Systems/1?%n"), "a1 and a2 would share"),
        (table("redfish", "a1", url="https://%n-bmc") + table("redfish", "a2", url="http://A1-bmc:80/"), "would share"),
        (
            table("redfish", "a1", url="https://bmc/redfish/v1/Systems/1") + table("redfish", "a2", url="https://bmc"),
            "a1 and a2 would share",
        ),
        (
            table("redfish", "a1", url="https://bmc") + table("redfish", "a2", url="https://bmc/redfish/v1/Systems/1"),
            "a1 and a2 would share",
        ),
        (table("fence-agent", "a[1-2]", program="f", options={"ip": "pdu"}), "a1 and a2 would share"),
        (table("command", "a[1-2]", **COMMANDS | {"off_command": ["off"]}), "share one power switch"),
        (table("command", "a[1-2]", **COMMANDS | {"status_command": ["status"]}), "share one status_command"),
        (table("command", "a[1-2]", **COMMANDS) + table("redfish", "a2", url="https://b"), "a2 has a fence already"),
        (table("command", off_command=["off"]), "status_command: missing"),
        (table("command", off_command=["off"], status_command=["off"]), "doctor runs it"),
        (table("command", **COMMANDS, off_text=" "), "off_text is not one line"),
        (table("command", **COMMANDS | {"off_command": "ipmitool power off"}), "not a list of words"),
        (table("command", **COMMANDS | {"off_command": ["/bin/ipmitool", "-P", "hunter2"]}), "ipmitool's -f"),
        (table("command", **COMMANDS | {"off_command": ["f", "--password=hunter2"]}), "every user can read"),
        (table("fence-agent", program="f", options={"passwd": "hunter2"}), "secret_files"),
        (table("fence-agent", program="f", secret_files={"password": "hunter2"}), "not a full path"),
        (table("fence-agent", program="f", options={"action": "reboot"}), "chooses the action"),
        (table("fence-agent", program="f", options={"ip": "a\naction=on"}), "not one line"),
        (table("redfish", url="https://admin:hunter2@%n"), "every user can read"),
        (table("redfish", url="https://%n", password="hunter2"), "password_file"),
        (table("redfish", url="%n-bmc"), "is not a URL"),
        (table("redfish", url="https://%n", username="admin"), "username needs password_file"),
        (table("ipmi"), "write one of redfish, fence-agent, command"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_no_secret(text, said):
    with pytest.raises(ConfigError, match=r"^config:\d+: fence\[\d\]") as caught:
        parse_config(text)
    assert said in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_the_blades_of_a_chassis_may_share_its_bmc():
    assert fenced("redfish", "a[1-2]", url="https://bmc/redfish/v1/Systems/%n").fence_of("a2")


def test_a_controller_has_no_fence(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "a3.example.org")
    fence = table("command", "a[1-3]", **COMMANDS)
    listed = parse_config('[controller]\nhosts = "head,A1.example.org"\n' + fence)
    assert [bool(listed.fence_of(node)) for node in ("a1", "a2")] == [False, True]
    assert "unless it is a controller" in failure(listed, "a1")
    assert parse_config(fence).fence_of("a3") is None


@pytest.mark.parametrize("node", ["a1", "a2", "a3"])
def test_a_controller_that_the_config_does_not_list_is_not_powered_off(tmp_path, monkeypatch, node):
    monkeypatch.setattr(socket, "gethostname", lambda: "a3")
    (tmp_path / "slurm.conf").write_text(
        "SlurmctldHost=a1(10.0.0.1)\n slurmctldhost = a2.site # backup\n#SlurmctldHost=a4"
    )
    head = f'[controller]\nhosts = "10.0.0.1"\n[slurm]\nconf = "{tmp_path}/slurm.conf"\n'
    config = parse_config(
        head + table("command", "a[1-4]", off_command=["true", "%n"], status_command=["false", "%n"], timeout_s=0.4)
    )
    assert "it is a controller" in failure(config, node)
    assert "it is a controller" not in failure(config, "a4")
