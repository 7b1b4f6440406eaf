"""The checks' decisions, with the clock in the test's hands."""

import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from slurm_power.agent.caps.node import NodeSnapshot
from slurm_power.agent.caps.state import Claim
from slurm_power.agent.health.findings import ProbedFaults
from slurm_power.agent.health.heartbeat import fitted
from slurm_power.agent.health.monitor import NvmlStalls
from slurm_power.agent.probes import host
from slurm_power.agent.probes.gpu_health import GpuHealthChecker, judge_driver, judge_fabric, judge_gpus
from slurm_power.agent.probes.gpu_history import GpuHistory
from slurm_power.agent.probes.host import Port, PortChecker
from slurm_power.agent.probes.symptoms import ProbeResult, cannot_tell, inconclusive, symptom
from slurm_power.config.checks import BUILT_IN, Checks, Storage
from slurm_power.config.load import ConfigError, parse_config
from slurm_power.faults.rules import ANY_CHECK, LOG_RULES, RULES
from slurm_power.gpu.driver import NvmlUnavailableError
from slurm_power.gpu.records import Gpu, GpuHealth
from slurm_power.history.records import Usage

CHECKS = Checks()
TIMING = CHECKS.timing


def gpu(**readings):
    return Gpu(index=0, uuid="a", pci="0000:18:00", **readings)


def view(*job_ids, **readings):
    usages = [Usage(job_id=j, attempt=0, node="n1", uid=1, started_at=0, gpus=["a"]) for j in job_ids]
    return NodeSnapshot(
        gpus=(gpu(**readings),), read_at=1, known_gpus=(gpu(),), claims=tuple(Claim(usage=u) for u in usages)
    )


def failing(kind, inventory=True):
    return NodeSnapshot(nvml_error=NvmlUnavailableError("no", kind), read_at=1, known_gpus=(gpu(),) * inventory)


class Node:
    def __init__(self):
        self.probed, self.now_s = ProbedFaults("n1"), 0

    def see(self, result, seen=None, after_s=10):
        self.now_s += after_s
        self.probed.update("probe", result, self.now_s)
        return [finding for finding, _ in self.probed.findings(seen or view(), 0, self.now_s)]

    @property
    def faults(self):
        return self.probed.open_keys(lambda check: True)


def codes(result):
    return [found.rule.code for found in result.symptoms]


def test_a_lasting_fault_is_found_again_for_a_new_job_a_worse_action_and_every_five_minutes():
    node = Node()
    views = [view(7, recovery_action=4), view(7, recovery_action=4), failing("hang"), view(recovery_action=4)]
    views += [view(8, recovery_action=4), view(8, recovery_action=1)]
    found = [node.see(judge_gpus(seen, 1, TIMING), seen) for seen in views]
    assert [[f.action for f in each] for each in found] == [["drain"], [], [], [], ["drain"], ["requeue"]]
    again = [node.see(judge_gpus(views[-1], 1, TIMING), views[-1], after_s) for after_s in (299, 1)]
    assert [len(each) for each in again] == [0, 1]
    assert again[1][0].id != found[-1][0].id


def test_a_passing_symptom_is_no_fault_but_leaves_the_node_in_cannot_tell():
    node, slow = Node(), ProbeResult([symptom("hw-slowdown", "hot", gpu=gpu()).lasting(30)])
    for result in [slow, slow, slow, ProbeResult()] * 3:
        assert node.see(result) == []
        assert bool(node.probed.unconfirmed_checks()) == (result is slow)
    assert [len(node.see(slow)) for _ in range(4)] == [0, 0, 0, 1]


def test_an_alert_that_comes_and_goes_is_rarely_repeated():
    node, results = Node(), [inconclusive(cannot_tell("disk", "why")), ProbeResult()]
    assert sum(len(node.see(result, after_s=60)) for result in results * 360) == 2
    assert node.faults == ()


@pytest.mark.parametrize(
    ("seen", "expected", "actions"),
    [
        (failing("hang"), 0, ["ignore", "drain"]),
        (failing("mismatch"), 0, ["drain"]),
        (failing("no-driver", inventory=False), 8, ["ignore", "drain"]),
        (failing("no-driver", inventory=False), 0, []),
        (failing("other"), 8, ["ignore"]),
        (failing("paused"), 8, []),
        (view(error="Unknown Error"), 1, ["drain"]),
        (view(error="Insufficient Permissions", is_forbidden=True), 1, ["ignore"]),
    ],
)
def test_nvmls_own_failures_never_requeue_and_never_drain_at_once(seen, expected, actions):
    symptoms = [*judge_driver(seen, expected, TIMING).symptoms, *judge_gpus(seen, expected, TIMING).symptoms]
    assert [found.rule.action for found in symptoms] == actions
    assert all(found.confirm_s >= 30 for found in symptoms if found.is_serious)


def examine(history, now, **figures):
    return codes(GpuHealthChecker(CHECKS, {}, now, now).judge([GpuHealth(uuid="a", **figures)], [gpu()], history))


def test_a_storm_of_corrected_errors_is_latched_on_an_idle_gpu_until_its_reset():
    """https://github.com/NVIDIA/NVSentinel/issues/1748"""
    history = GpuHistory()
    assert [examine(history, now, corrected=10**8 + 160 * now) for now in range(0, 600, 10)] == [[]] * 60
    assert examine(history, 600, corrected=10**9) == ["ecc-rate"]
    assert examine(history, 9000, corrected=10**9) == ["ecc-rate"]
    history.of("a").note_reset(9001, 9001)
    assert examine(history, 9010, corrected=0) == []


def test_a_reset_is_dated_by_the_energy_counter_so_a_later_fault_stays():
    history = GpuHistory()
    history.note([gpu(energy_j=9000, draw_w=100)], 10, 10)
    examine(history, 10, uncorrected=0, is_remap_pending=True)
    assert examine(history, 18, uncorrected=1) == ["ecc-uncorrected"]
    history.note([gpu(energy_j=500, draw_w=100)], 20, 20)
    assert examine(history, 28, uncorrected=1, is_remap_pending=False) == ["ecc-uncorrected"]
    assert history.reset_at() == {"a": 15}


def test_a_reset_while_the_clock_was_ahead_clears_no_later_fault():
    history = GpuHistory()
    history.note([gpu(energy_j=9000, draw_w=100)], 86_410, 0)
    history.note([gpu(energy_j=500, draw_w=100)], 86_420, 10)
    examine(history, 86_420, uncorrected=0)
    examine(history, 86_420, uncorrected=1)
    history.note([gpu(energy_j=600, draw_w=100)], 20, 20)
    assert (history.reset_at(), history.reset_s()) == ({"a": 15}, {"a": 5})
    assert examine(history, 21, uncorrected=1) == ["ecc-uncorrected"]
    history.of("a").note_reset(30, 30)
    assert examine(history, 31, uncorrected=0) == []


def test_a_reset_that_slow_queries_found_is_dated_by_their_start_on_both_clocks():
    history = GpuHistory()
    examine(history, 10, is_remap_pending=True)
    GpuHealthChecker(CHECKS, {}, 20, 130, took_s=30).judge(
        [GpuHealth(uuid="a", is_remap_pending=False)], [gpu()], history
    )
    assert (history.reset_at(), history.reset_s()) == ({"a": 20}, {"a": 100})


def test_a_gpu_that_is_back_or_has_done_its_remap_was_reset_but_an_unreadable_one_was_not():
    history = GpuHistory()
    for now, reading in enumerate([gpu(), gpu(is_lost=True, error="lost"), gpu(error="Unknown Error")]):
        history.note([reading], now, now)
    assert history.reset_at() == {}
    history.note([gpu()], 5, 5)
    assert history.reset_at() == {"a": 5}
    for now, is_pending in ((6, True), (7, None), (8, False), (9, False)):
        examine(history, now, is_remap_pending=is_pending)
    assert history.reset_at() == {"a": 8}


class Ports(Node):
    """Ports a and b are expected."""

    def __init__(self):
        super().__init__()
        self._fabric = PortChecker()
        self._expected = {"ib-ports": 2, "ib-gbps a": 400, "ib-gbps b": 400}

    def run(self, for_s, up="ab", drops=None, otherwise="1: DOWN"):
        for _ in range(for_s // 10):
            ports = [
                Port(name, name, "4: ACTIVE" if name in up else otherwise, "", "400 Gb/sec", (drops or {}).get(name, 0))
                for name in "abc"
            ]
            self.result = self._fabric.judge(ports, self._expected, CHECKS, self.now_s + 10)
            self.see(self.result)
        return self.faults


def test_a_spare_port_may_flap_and_a_cable_may_move():
    """https://github.com/leptonai/gpud/pull/989"""
    ports = Ports()
    for drops in range(20):
        assert ports.run(10, drops={"c": drops}) + ports.run(60, "abc", {"c": drops}) == ()
        assert ports.result.inventory["ib-ports"] == 2
    assert ports.run(600, "ac", {"c": 19}) == ()


def test_flaps_at_bring_up_do_not_count_and_later_ones_pass():
    """https://github.com/leptonai/gpud/pull/1247"""
    ports = Ports()
    assert ports.run(80, "b", {"a": 9}) + ports.run(60, drops={"a": 9}) + ports.run(60, drops={"a": 11}) == ()
    assert ports.run(10, drops={"a": 12}) == ("ib-flapping a",)
    assert ports.run(600, drops={"a": 12}) == ("ib-flapping a",)
    assert ports.run(120, drops={"a": 12}) == ()


def test_a_full_counter_of_drops_is_not_taken_for_a_steady_link():
    ports = Ports()
    ports.run(10, drops={"a": 255, "b": 254})
    (found,) = ports.result.symptoms
    assert (found.rule.code, found.subject) == ("inconclusive", "a")
    assert "perfquery -R" in found.evidence


def test_a_port_that_returns_must_settle():
    """https://github.com/leptonai/gpud/pull/1110"""
    ports = Ports()
    assert ports.run(10) + ports.run(30, "b") == ()
    assert {ports.run(10, "b"), ports.run(110), ports.run(10, "b"), ports.run(120)} == {("ib-down a",)}
    assert ports.run(10) == ()


def test_a_subnet_manager_has_time_to_come_back():
    ports = Ports()
    assert ports.run(10) + ports.run(90, "", otherwise="2: INIT") == ()
    assert not any(found.is_urgent for found in ports.result.symptoms)
    assert ports.run(10, "", otherwise="2: INIT") == ("ib-down a", "ib-down b")


@pytest.mark.parametrize(
    ("usual_gb", "total_gb", "found"),
    [(16, 15, []), (2048, 2030, []), (2048, 4096, []), (1536, 1504, ["memory-missing"]), (64, 48, ["memory-missing"])],
)
def test_only_a_lost_module_is_a_memory_fault(mocker, tmp_path, usual_gb, total_gb, found):
    mocker.patch.object(host, "_NUMA_NODES", tmp_path)
    full = psutil.virtual_memory()._replace(total=total_gb * 2**30, available=0, free=0)
    mocker.patch("psutil.virtual_memory", return_value=full)
    assert codes(host.check_memory({"memory-mb": usual_gb * 1024}, TIMING)) == found


def test_the_gpus_memory_is_not_the_hosts(mocker, tmp_path):
    def check(expected, *nodes):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        for number, (cpus, size_gb) in enumerate(nodes):
            (node := folder / f"node{number}").mkdir(parents=True)
            (node / "cpulist").write_text(f"{cpus}\n")
            (node / "meminfo").write_text(f"Node {number} MemTotal:  {size_gb * 2**20} kB\nNode {number} MemFree: 1 kB")
        mocker.patch.object(host, "_NUMA_NODES", folder)
        return host.check_memory(expected, TIMING)

    cpus, with_gpus = [("0-71", 480), ("72-143", 480)], {"memory-mb": (960 + 2 * 184) * 1024}
    first = check(with_gpus, *cpus, ("", 184), ("", 184))
    assert (codes(first), first.inventory) == ([], {"cpu-memory-mb": 960 * 1024})
    expected = with_gpus | first.inventory
    assert codes(check(expected, *cpus, ("", 184), ("", 0))) == codes(check(expected, *cpus)) == []
    assert codes(check(expected, cpus[0], ("72-143", 420), ("", 184), ("", 244))) == ["memory-missing"]


def test_a_mount_point_may_have_any_name_and_an_automounters_trigger_is_no_mount(mocker, tmp_path):
    for name in ("a b", "auto"):
        (tmp_path / name).mkdir()
    (tmp_path / "mounts").write_text(f"s:/x {tmp_path}/a\\040b nfs4 rw 0 0\nmap {tmp_path}/auto autofs rw 0 0\n")
    mocker.patch.object(host, "_HOSTS_MOUNTS", tmp_path / "mounts")
    found = [
        host.check_mount(path, host.statfs_program(path, "n1"), TIMING)
        for path in (tmp_path / "a b", tmp_path / "auto")
    ]
    assert list(map(codes, found)) == [[], ["mount-missing"]]


def test_a_folder_that_only_a_sandbox_has_bound_is_not_mounted(tmp_path):
    private = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    code = (
        "import sys, pathlib; from slurm_power.agent.probes import host; from slurm_power.config.checks import Timing;"
        "path = pathlib.Path(sys.argv[1]); print(host.check_mount(path, host.statfs_program(path, 'n1'), Timing()))"
    )
    script = 'mount --bind "$2" "$2" && exec "$0" -c "$1" "$2"'
    assert b"mount-missing" in subprocess.check_output([*private, "sh", "-c", script, sys.executable, code, tmp_path])


@pytest.mark.parametrize(
    ("blocks", "inodes", "free_inodes", "evidence"),
    [(20, 1000, 20, []), (20, 0, 0, []), (19, 1000, 20, ["1.9% of its space"]), (20, 1000, 1, ["0.1% of its inodes"])],
)
def test_a_disk_needs_space_and_inodes(tmp_path, mocker, blocks, inodes, free_inodes, evidence):
    status = os.statvfs_result((4096, 4096, 1000, blocks, blocks, inodes, free_inodes, free_inodes, 0, 255))
    mocker.patch("os.statvfs", return_value=status)
    result = host.check_disk(tmp_path, host.statfs_program(tmp_path, "n1"), Checks(storage=Storage(min_free_percent=2)))
    assert [found.evidence for found in result.symptoms] == [f"{tmp_path} has {text} free" for text in evidence]


def test_a_disk_that_is_not_there_only_alerts_but_a_mount_drains(tmp_path):
    path = tmp_path / "absent"
    assert codes(host.check_disk(path, host.statfs_program(path, "n1"), CHECKS)) == ["inconclusive"]
    assert codes(host.check_mount(path, host.statfs_program(path, "n1"), TIMING)) == ["mount-missing"]
    assert codes(host.check_mount(Path("/proc"), host.statfs_program(path, "n1"), TIMING)) == ["mount-broken"]


def test_diagnostics_fit_a_message():
    files = fitted({f"file{number}": "\N{SNOWMAN}" * 100_000 + "end" for number in range(5)})
    assert 400_000 < sum(len(text.encode()) for text in files.values()) < 512_000
    assert all(text.endswith("end") for text in files.values())


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('[checks]\noff = "nvlinks"', '2: checks.off: "nvlinks" is not a check; did you mean nvlink?'),
        ('[checks]\nobserve = ["zzz"]', "use kernel-log, dead-node, nvml"),
        ('[checks]\nobserve = "ecc"\noff = "ECC"', '"ecc" is in both'),
        ('[[checks.command]]\nname = "a"\nargv = "nhc -a"', '3: checks.command[1].argv: "nhc -a" is one string'),
        ('[[checks.command]]\nname = "a"\nargv = []', "names no program"),
        ('[[checks.command]]\nname = "ecc"\nargv = ["a"]', "built-in"),
        ('[[checks.command]]\nname = "a"\nargv = ["a"]\nfault_exits = 0', "0 is not allowed"),
        ('[[checks.command]]\nname = "a"\nargv = ["a"]\n' * 2, 'two commands are named "a"'),
        ('[checks.storage]\nmounts = "home"', "relative path"),
    ],
)
def test_a_mistake_in_the_checks_is_named(text, said):
    with pytest.raises(ConfigError, match=re.escape(said)):
        parse_config(text)


def test_a_command_can_be_observed_by_its_name():
    checks = parse_config('[checks]\nobserve = "NHC, dead-node"\n[[checks.command]]\nname = "nhc"\nargv = ["a"]').checks
    assert [checks.mode_of(name) for name in ("nhc", "dead-node", "ecc")] == ["observe", "observe", "enforce"]


def test_the_manual_names_every_check():
    page = (Path(__file__).parents[2] / "docs/reference/fault-codes.md").read_text()
    assert [check for check in BUILT_IN if f"`{check}`" not in page] == []
    probed = {code: rule for code, rule in RULES.items() if code not in LOG_RULES and rule.check != ANY_CHECK}
    assert {rule.check for rule in probed.values()} <= set(BUILT_IN)


@pytest.mark.parametrize(("action", "is_reset"), [(1, True), (2, True), (3, False), (4, True), (5, False), (6, True)])
def test_only_the_end_of_a_recovery_action_that_needs_a_reset_proves_one(action, is_reset):
    history = GpuHistory()
    history.of("a").latched["ecc-uncorrected"] = 1, "rose"
    for now, seen in enumerate((0, action, 0), start=10):
        history.note([gpu(recovery_action=seen, energy_j=now)], now, now)
    assert (bool(history.reset_at()), not history.of("a").latched) == (is_reset, is_reset)


@pytest.mark.parametrize(("action", "remedy"), [(3, "wait"), (5, "restart IMEX")])
def test_a_recovery_action_that_needs_no_reset_only_drains(action, remedy):
    (found,) = judge_gpus(view(7, recovery_action=action), 1, TIMING).symptoms
    assert (found.rule.action, found.rule.remedy) == ("drain", remedy)


@pytest.mark.parametrize(
    ("seen", "has_joined", "after_s"),
    [
        (view(fabric="pending"), False, [90]),
        (view(7, fabric="pending"), False, [0]),
        (view(fabric="pending"), True, [0]),
        (view(fabric="failed"), False, [0]),
        (view(fabric="ready"), False, []),
        (view(), False, []),
    ],
)
def test_the_fabric_gets_time_only_to_start_on_an_empty_node(seen, has_joined, after_s):
    assert [found.confirm_s for found in judge_fabric(seen, 1, TIMING, has_joined=has_joined).symptoms] == after_s


def minutes_to_drain(jobs_at):
    """NVML falls silent at 0. `jobs_at` gives the start of each job that is on the node at a time."""
    node, stalls = Node(), NvmlStalls()
    while not node.faults:
        usages = [Usage(job_id=j, attempt=0, node="n1", uid=1, started_at=at) for j, at in jobs_at(node.now_s).items()]
        result = judge_driver(failing("hang"), 1, TIMING)
        node.see(stalls.allow_for("probe", result, [Claim(usage=u) for u in usages], node.now_s, TIMING.stall_s))
    return node.now_s // 60


def test_only_a_job_that_was_there_when_nvml_fell_silent_excuses_that():
    assert minutes_to_drain(lambda now_s: {}) == 1
    assert minutes_to_drain(lambda now_s: {7: -5}) == 30
    assert minutes_to_drain(lambda now_s: {7: -5} if now_s <= 300 else {8: 300}) == 6  # a minute after its end
    assert minutes_to_drain(lambda now_s: {now_s: now_s + 1}) == 1


def test_a_sites_command_may_be_named_fabric():
    config = parse_config('[checks]\nobserve = "fabric"\n[[checks.command]]\nname = "fabric"\nargv = ["true"]')
    assert config.checks.mode_of(config.checks.command[0].name) == "observe"
