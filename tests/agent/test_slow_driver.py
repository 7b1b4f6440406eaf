"""A real agent on a driver that behaves as real ones do, with the times scaled down."""

import socket
import time
from contextlib import suppress

import psutil

from slurm_power.lab.gpu_board import FABRIC_COMPLETED
from slurm_power.wire.messages import Finding
from tests.agent.test_hook import TREE


def limits_w(watched):
    return [gpu.limit_mw // 1000 for gpu in watched.board.read()]


def has_nvml_open(watched):
    with suppress(psutil.NoSuchProcess):
        return any("slurm_power.gpu.nvml" in child.cmdline() for child in psutil.Process(watched.agent.pid).children())


def start_and_await_ready(watched):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as systemd:
        systemd.bind("")

        def is_ready():
            with suppress(BlockingIOError):
                return systemd.recv(256) == b"READY=1"

        watched.start(NOTIFY_SOCKET="@" + systemd.getsockname()[1:].decode())
        watched.until("the agent to be ready", is_ready)


def test_a_stall_under_a_job_only_alerts_until_it_outlasts_the_job(watched):
    """https://github.com/NVIDIA/TensorRT-LLM/issues/17429"""
    watched.start().well()
    watched.hook("prolog")
    watched.fault("nvml-busy")
    assert watched.finding(code="inconclusive", check="nvml").action == "ignore"
    until_s = time.monotonic() + 3  # three times hang_s
    watched.until("that long", lambda: time.monotonic() > until_s)
    assert watched.serious_codes() == set()
    watched.hook("epilog")
    assert watched.finding(code="nvml-hang").action == "drain"
    watched.set(None, busy_until_ns=0)
    assert not watched.well().reset_at
    watched.until("the cap to be lifted", lambda: limits_w(watched) == [700] * 4)


def test_slurmd_waits_for_the_safe_cap_where_nvml_starts_slowly(watched):
    watched.configure(TREE)
    watched.set(None, start_ms=6000)  # beyond 1.5 times nvml_timeout_s
    start_and_await_ready(watched)
    assert max(limits_w(watched)) < 700
    watched.well()
    assert not watched.got(Finding)


def test_slurmd_waits_until_the_watchdog_knows_of_a_fabric_that_is_not_ready(watched):
    watched.fault("fabric-pending")
    start_and_await_ready(watched)
    assert watched.serious_codes() == {"fabric-pending"}
    watched.heartbeat(faults=("fabric-pending",))
    for index in range(4):
        watched.set(index, fabric_state=FABRIC_COMPLETED)
    watched.well()


def test_slurmd_does_not_wait_for_the_fabric_in_observe_mode(watched):
    watched.configure(mode="observe", timing="hang_s = 600")
    watched.fault("fabric-pending")
    start_and_await_ready(watched)
    assert watched.serious_codes() == set()


def test_a_job_is_told_of_the_limit_that_its_gpu_enforces(watched):
    watched.set(0, external_mw=250_000)
    watched.start().well()
    watched.hook("prolog")
    assert limits_w(watched)[0] == 300
    assert (watched.folder / "run/node/n1/jobs/7").read_text() == "1 250 normal\n"


def test_with_every_part_off_nvml_is_closed_once_the_limits_are_back(watched):
    watched.start().well()
    watched.hook("prolog")
    watched.configure(mode="off")
    watched.until("the cap to be lifted", lambda: limits_w(watched) == [700] * 4)
    watched.hook("epilog")
    watched.until("NVML to be closed", lambda: not has_nvml_open(watched))
    watched.configure()
    watched.well()
    watched.hook("prolog", 8)
    assert (limits_w(watched)[0], watched.serious_codes()) == (300, set())


def test_slurmd_does_not_wait_for_nvml_where_the_fabric_check_is_off(watched):
    watched.configure('[checks]\noff = "fabric"')
    watched.set(None, start_ms=100_000)
    start_and_await_ready(watched)
    assert watched.serious_codes() == set()


def test_slurmd_waits_until_the_watchdog_knows_of_a_driver_that_hides_the_fabric(watched):
    watched.configure(timing="confirm_s = 2")
    watched.fault("nvml-mismatch")
    start_and_await_ready(watched)
    assert watched.serious_codes() == {"nvml-mismatch"}
