"""The smoother's logic, with a stand-in for PyTorch. tests/torch/test_smoother.py has the real one."""

import sys
import threading
import time

import pytest

from slurm_power.gpu.driver import Driver
from slurm_power.job import api
from slurm_power.job.smoother import Smoother, core
from slurm_power.job.smoother.core import SLICE_S, Duty, Slice, parse_floor
from slurm_power.lab.gpu_board import LIBRARY


class Mark(threading.Event):
    def query(self):
        return self.is_set()

    def synchronize(self):
        self.wait(30)


class FakeMatrices:
    largest, uuid, is_host_ahead = 128, None, False

    def __init__(self):
        self.marks = []

    def mark(self):
        self.marks.append(Mark())
        if not self.is_host_ahead:
            self.marks[-1].set()
        return self.marks[-1]

    def enter_thread(self):
        pass

    def multiply(self, side, count):
        time.sleep(SLICE_S)


@pytest.fixture
def matrices(mocker):
    fake = FakeMatrices()
    mocker.patch.dict(sys.modules, {"slurm_power.job.smoother.matrices": mocker.Mock(Matrices=lambda device: fake)})
    return fake


def until(condition):
    deadline_s = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.002)


def await_filling(smoother):
    before = smoother.slices
    until(lambda: smoother.slices > before + 2)


def assert_resting(smoother):
    before = smoother.slices
    time.sleep(0.04)
    assert smoother.slices <= before + 1  # One may have been under way.


def test_it_fills_gaps_and_nothing_else(matrices):
    with Smoother("100%") as smoother:
        assert_resting(smoother)
        with smoother.gap():
            with smoother.gap():
                await_filling(smoother)
            await_filling(smoother)
        assert_resting(smoother)
    assert smoother.failure is None
    assert not any(thread.is_alive() for thread in smoother._threads)


def test_a_gap_is_where_the_gpu_meets_it_and_not_the_host(matrices):
    matrices.is_host_ahead = True
    with Smoother("100%") as smoother:
        with smoother.gap():
            pass
        assert_resting(smoother)
        matrices.marks[0].set()
        await_filling(smoother)
        matrices.marks[1].set()
        assert_resting(smoother)


def test_it_stops_while_the_job_is_dimmed(matrices, mocker):
    is_dimmed = mocker.patch.object(api, "is_dimmed", return_value=False)
    with Smoother("80%") as smoother, smoother.gap():
        await_filling(smoother)
        is_dimmed.return_value = True
        assert_resting(smoother)
        is_dimmed.return_value = False
        await_filling(smoother)


def test_it_does_not_hide_a_hang(matrices):
    with Smoother("100%", longest_gap_s=0.05) as smoother, smoother.gap():
        until(lambda: smoother.slices and smoother._filling_since_s == float("inf"))
        assert_resting(smoother)


def test_it_follows_the_gpus_limit_and_draw(matrices, board, tmp_path, mocker):
    """Through the real pynvml, on an emulated GPU that stays at its idle 70 W."""
    admin = Driver(tmp_path / "n1" / LIBRARY, timeout_s=30)
    matrices.uuid = admin.read()[1].uuid
    mocker.patch("slurm_power.gpu.driver.Driver", return_value=Driver(tmp_path / "n1" / LIBRARY, timeout_s=30))
    mocker.patch.multiple(core, _READING_SPAN_S=0.02, _READINGS_EVERY_S=0.02)
    with Smoother("280W") as smoother, smoother.gap():
        until(lambda: smoother._duty.share == pytest.approx(2 / 3))  # twice the plan, which is as far as it goes
        admin.set_limits({matrices.uuid: 600})
        until(lambda: smoother._is_limit_lowered)
        assert_resting(smoother)
        admin.set_limits({matrices.uuid: 700})
        await_filling(smoother)
    admin.close()


@pytest.mark.parametrize("broken", ["mark", "enter_thread", "multiply"])
def test_its_own_failure_is_one_warning(matrices, mocker, caplog, broken):
    mocker.patch.object(matrices, broken, side_effect=RuntimeError("CUDA out of memory"))
    with Smoother("80%") as smoother:
        for _ in range(3):
            with smoother.gap():
                until(lambda: smoother.failure)
    assert caplog.text.count("the job goes on without it: RuntimeError: CUDA out of memory") == 1


def test_without_pytorch_the_job_goes_on(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "slurm_power.job.smoother.matrices", raising=False)
    with Smoother("80%") as smoother, smoother.gap():
        assert "torch" in smoother.failure


def test_the_programs_own_error_passes_through_and_ends_the_gap(matrices):
    with Smoother("80%") as smoother:
        with pytest.raises(KeyError), smoother.gap():
            raise KeyError
        assert_resting(smoother)
        assert smoother.failure is None


def test_with_no_floor_it_is_off(matrices):
    with Smoother(None) as smoother, smoother.gap():
        assert (matrices.marks, smoother._threads, smoother.failure) == ([], [], None)


@pytest.mark.parametrize("floor", [0.8, "5%", "120%", "2MW", "lots", -1])
def test_a_bad_floor_is_refused(floor):
    with pytest.raises(ValueError, match=r"like|percentage"):
        Smoother(floor)


@pytest.mark.parametrize(("floor", "limit_w", "reached_w"), [("70%", 700, 490), (400, 700, 400), ("600W", 450, 450)])
def test_the_duty_settles_on_the_floor_or_the_limit(floor, limit_w, reached_w):
    duty = Duty(parse_floor(floor))
    duty.learn_limits(700, limit_w)
    for _ in range(6):
        draw_w = 110 + duty.share * (590 - 110)  # Both ends differ from the guess.
        duty.learn_draw(draw_w)
    assert draw_w == pytest.approx(reached_w, abs=1)


@pytest.mark.parametrize("flops", [1e10, 1e13, 2e15])
def test_a_slice_settles_near_a_millisecond_on_any_device(flops):
    piece, took_s = Slice(4096), []
    for _ in range(150):
        side, count = piece.shape()
        took_s.append(count * (5e-6 + 2 * side**3 / flops))
        piece.took(took_s[-1])
    assert max(took_s) < 1.7 * SLICE_S
    assert sum(took_s[-20:]) / 20 == pytest.approx(SLICE_S, rel=0.25)
