"""The real pynvml, on the emulated library."""

import subprocess
import sys
import time
from contextlib import closing, suppress

import psutil
import pytest

from slurm_power.gpu import driver as driver_module
from slurm_power.gpu.driver import Driver, NvmlUnavailableError
from slurm_power.lab.cluster import wait_for
from slurm_power.lab.gpu_board import LIBRARY


@pytest.fixture
def driver(board, tmp_path):
    with closing(Driver(tmp_path / "n1" / LIBRARY, timeout_s=30)) as driver:
        yield driver


def test_a_reading(driver):
    first, *others = driver.read()
    assert (first.pci, first.minor, first.min_w, first.max_w, first.limit_w, first.draw_w) == (
        "0000:18:00",
        2,
        200,
        700,
        700,
        70,
    )
    assert [gpu.minor for gpu in others] == [3, 1, 0]


def test_draw_follows_load_and_cap_a_second_behind(driver, board):
    uuid, began_s = driver.read()[0].uuid, time.monotonic()
    board.load([0, 1], 600)
    assert driver.set_limits({uuid: 300})[uuid].limit_w == 300
    wait_for("the draws", lambda: [gpu.draw_w for gpu in driver.read()] == [300, 700, 70, 70], 30)
    assert time.monotonic() - began_s >= 1
    gpus = driver.read()
    assert gpus[1].energy_j > gpus[0].energy_j > gpus[2].energy_j


def test_nvmls_refusals_come_back_as_they_are(driver, board):
    uuids = [gpu.uuid for gpu in driver.read()]
    assert driver.set_limits({"GPU-none": 300})["GPU-none"].error == "Not Found"
    with board.edit() as state:
        state.gpus[2].refuses_limits = state.gpus[3].is_lost = 1
    written = driver.set_limits(dict(zip(uuids, [199, 701, 300, 300], strict=True)))
    assert [result.error for result in written.values()] == [
        "Invalid Argument",
        "Invalid Argument",
        "Not Supported",
        "GPU is lost",
    ]
    assert [(gpu.limit_w, gpu.is_lost) for gpu in driver.read()] == [(700, False)] * 3 + [(None, True)]


def test_a_lost_gpu_keeps_no_other_from_its_limit(driver, board):
    uuids = [gpu.uuid for gpu in driver.read()]
    with board.edit() as state:
        state.gpus[0].is_lost = 1
    written = driver.set_limits(dict.fromkeys(uuids, 300))
    assert [result.limit_w for result in written.values()] == [None, 300, 300, 300]


def test_a_limit_at_a_fractional_end_of_its_range_can_be_put_back(driver, board):
    with board.edit() as state:
        state.gpus[0].max_mw = state.gpus[0].limit_mw = 699_600
        state.gpus[1].min_mw = state.gpus[1].limit_mw = 200_400
    found_w = {gpu.uuid: gpu.limit_w for gpu in driver.read()[:2]}
    assert [result.limit_w for result in driver.set_limits(found_w).values()] == [699, 201]


def test_a_driver_before_570_still_tells_of_a_needed_reset(driver, board):
    with board.edit() as state:
        state.gpus[0].has_old_driver = state.gpus[1].has_old_driver = state.gpus[1].recovery_action = 1
    healthy, broken, *_ = driver.read()
    assert (healthy.recovery_action, broken.recovery_action) == (0, 1)
    assert (broken.draw_w, broken.limit_w, broken.pci) == (None, 700, "0000:26:00")


def library_of(source, folder):
    argv = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{LIBRARY}", "-o", folder / LIBRARY, "-x", "c", "-"]
    subprocess.run(argv, input=source, check=True)
    return folder / LIBRARY


def test_what_the_library_prints_is_no_reply(tmp_path):
    stub = b'#include <unistd.h>\nint nvmlInitWithFlags(int f) { return write(1, "WARNING:\\n", 9); }'
    with pytest.raises(NvmlUnavailableError, match="Driver Not Loaded"):  # which is error 9
        Driver(library_of(stub, tmp_path), timeout_s=30).read()


def test_a_driver_reload_costs_no_reading(driver, board):
    driver.read()
    with board.edit() as state:
        state.driver_loads += 1
    assert len(driver.read()) == 4


def set_on(board, **values):
    with board.edit() as state:
        for name, value in values.items():
            setattr(state, name, value)


def answer_of(driver):
    def read():
        with suppress(NvmlUnavailableError):
            return driver.read()

    return wait_for("NVML to answer", read, 60)


def failure_of(call):
    with pytest.raises(NvmlUnavailableError) as raised:
        call()
    return raised.value.kind


def test_a_hang_ends_at_the_deadline_and_piles_up_no_process(driver, board):
    before = set(psutil.Process().children())
    driver.read()
    child = set(psutil.Process().children()) - before
    driver.timeout_s = 0.2
    set_on(board, is_hung=True)
    assert failure_of(driver.read) == "hang"
    driver.timeout_s = 3600  # so that the test would not end if a later caller waited
    assert [failure_of(driver.read) for _ in range(3)] == ["hang"] * 3
    set_on(board, is_hung=False)
    assert len(answer_of(driver)) == 4
    assert set(psutil.Process().children()) - before == child
    driver.close(30)
    assert set(psutil.Process().children()) <= before


def test_a_start_that_outlasts_the_timeout_is_left_to_finish(board, tmp_path):
    set_on(board, start_ms=1000)
    with closing(Driver(tmp_path / "n1" / LIBRARY, timeout_s=0.2)) as driver:
        assert failure_of(driver.read) == "starting"
        assert len(answer_of(driver)) == 4
    with closing(Driver(tmp_path / "n1" / LIBRARY, timeout_s=0.2, start_wait_s=60)) as driver:
        assert len(driver.read()) == 4


def test_a_start_that_outlasts_all_patience_is_a_hang_and_gets_longer_each_time(board, tmp_path, monkeypatch):
    monkeypatch.setattr(driver_module, "MAX_SILENCE_S", 0.1)
    monkeypatch.setattr(driver_module, "RETRY_S", 0)
    set_on(board, start_ms=1000)
    with closing(Driver(tmp_path / "n1" / LIBRARY, timeout_s=0.1)) as driver:
        wait_for("a hang", lambda: failure_of(driver.read) == "hang", 60)
        assert len(answer_of(driver)) == 4


def test_a_driver_that_is_always_a_little_late_is_still_read(driver, board):
    driver.read()
    set_on(board, read_us=25_000)  # A reading makes over 20 calls.
    driver.timeout_s = 0.5
    assert failure_of(driver.read) == "hang"
    assert len(answer_of(driver)) == 4


def test_a_stall_lets_no_more_than_the_write_under_way_land_late(driver, board):
    uuids = [gpu.uuid for gpu in driver.read()]
    set_on(board, is_hung=True)
    driver.timeout_s = 0.2
    assert failure_of(lambda: driver.set_limits(dict.fromkeys(uuids, 300))) == "hang"
    set_on(board, is_hung=False)
    assert [gpu.limit_w for gpu in answer_of(driver)][1:] == [700] * 3


@pytest.mark.parametrize(
    ("state", "status", "fabric"),
    [(0, 0, None), (1, 0, "pending"), (2, 0, "pending"), (3, 0, "ready"), (3, 999, "failed"), (3, 3, None)],
)
def test_the_fabrics_state(driver, board, state, status, fabric):
    with board.edit() as edited:
        edited.gpus[1].fabric_state, edited.gpus[1].fabric_status = state, status
    assert [gpu.fabric for gpu in driver.read()] == ["ready", fabric, "ready", "ready"]


def test_a_gpu_in_mig_mode_is_in_no_fabric(driver, board):
    with board.edit() as state:
        state.gpus[0].slices, state.gpus[0].fabric_state = 2, 2
    assert [gpu.fabric for gpu in driver.read()] == [None, "ready", "ready", "ready"]


def test_a_lower_enforced_limit_is_told_apart_from_the_requested_one(driver, board):
    with board.edit() as state:
        state.gpus[0].external_mw = 500_000
    held, free, *_ = driver.read()
    assert (held.limit_w, held.enforced_w, free.enforced_w) == (700, 500, 700)
    for limit_w, enforced_w in ((300, 300), (600, 500)):
        driver.set_limits({held.uuid: limit_w})
        assert driver.read()[0].enforced_w == enforced_w


def test_a_missing_library_is_named(tmp_path):
    with pytest.raises(NvmlUnavailableError, match=r"absent\.so"):
        Driver(tmp_path / "absent.so", timeout_s=30).read()


def test_a_start_that_fails_late_tells_why(tmp_path):
    stub = b"#include <unistd.h>\nint nvmlInitWithFlags(int f) { sleep(1); return 9; }"
    with closing(Driver(library_of(stub, tmp_path), timeout_s=0.1)) as driver:
        assert failure_of(driver.read) == "starting"
        wait_for("the driver's own error", lambda: failure_of(driver.read) == "no-driver", 60)


def test_a_child_that_is_slow_to_die_is_replaced_once_it_has(driver, mocker, monkeypatch):
    """The kernel closes its pipes before the driver has let go of the GPUs, which can take seconds."""
    monkeypatch.setattr(driver_module, "RETRY_S", 0)
    driver.read()
    mocker.patch.object(subprocess.Popen, "wait", side_effect=subprocess.TimeoutExpired("nvml", 30))
    mocker.patch.object(subprocess.Popen, "poll", return_value=None)
    driver.close(30)
    assert failure_of(driver.read) == "hang"
    mocker.stopall()
    assert len(answer_of(driver)) == 4


def test_the_child_does_without_the_large_modules_that_it_never_uses():
    code = "import sys, slurm_power.gpu.nvml; print(*sys.modules); import ctypes.util; assert ctypes.util.__file__"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"subprocess", "shutil", "tempfile", "typing"} & set(imported.split())
