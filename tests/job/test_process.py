"""The wrapper as a process, outside Slurm: streams, signals, statuses and orphans."""

import os
import pty
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from slurm_power.job import api, probe
from slurm_power.lab.cluster import wait_for

RUN = (sys.executable, "-m", "slurm_power", "run")
# It tells each signal that it gets, and ends at SIGUSR2.
COUNTER = """
import os, signal
watched = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
signal.pthread_sigmask(signal.SIG_BLOCK, watched)
print("ready", flush=True)
while (number := signal.sigwait(watched)) != signal.SIGUSR2:
    print(number.name, flush=True)
"""
FAMILY = "(setsid sleep 600 & echo $!); sleep 600 & echo $!; echo $$; read _"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments, **how):
    return subprocess.run([*RUN, *arguments], capture_output=True, timeout=60, **how)


@contextmanager
def begin(*command, before=(), stdin=subprocess.PIPE, **how):
    argv = [*before, *RUN, "-q", *command]
    with subprocess.Popen(argv, stdin=stdin, stdout=subprocess.PIPE, text=True, **how) as wrapper:
        deadline = threading.Timer(60, wrapper.kill)
        deadline.start()
        try:
            yield wrapper
        finally:
            deadline.cancel()
            wrapper.kill()


def test_arguments_streams_open_files_and_the_status_pass_through(tmp_path):
    reader, writer = os.pipe()
    script = f'cat; printf "[%s]" "$@"; echo oops >&2; echo more >&{writer}; exit 3'
    done = run("bash", "-c", script, "-", "--help", "a b", "", b"\xff", "--", input=b"in\0put", pass_fds=[writer])
    assert (done.returncode, done.stdout) == (3, b"in\0put[--help][a b][][\xff][--]")
    assert done.stderr.startswith(b"oops\nslurm-power: after ")
    assert os.read(reader, 10) == b"more\n"
    assert list(tmp_path.iterdir()) == []


def test_the_command_gets_the_environment_and_signal_settings_that_it_would_have_had():
    script = "trap '' HUP; exec \"$@\" sh -c 'grep -E \"^Sig(Blk|Ign)\" /proc/self/status; ls /proc/self/fd; env'"
    plain, wrapped = (
        subprocess.check_output(["sh", "-c", script, "-", *prefix], env={"PATH": os.defpath}, text=True).splitlines()
        for prefix in ((), (*RUN, "-q"))
    )
    assert sorted(line for line in wrapped if not line.startswith("SLURM_POWER_RUN")) == sorted(plain)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_death_by_a_signal_stays_that(number):
    script = f"import os, signal; signal.signal(2, signal.SIG_DFL); os.kill(os.getpid(), {number})"
    assert run(sys.executable, "-S", "-c", script).returncode == -number


def test_a_command_that_cannot_run_ends_as_in_a_shell(tmp_path):
    missing, folder = run("no-such-\x1b[0m"), run(tmp_path)
    assert (missing.returncode, folder.returncode) == (127, 126)
    assert b"cannot run 'no-such-\\x1b[0m': No such file" in missing.stderr


@pytest.mark.parametrize(("option", "value"), [("--signal", "KILL"), ("--hang-after", "soon"), ("--margin", "0")])
def test_a_bad_option_is_named_and_nothing_runs(option, value):
    done = run(option, value, "echo", "ran")
    assert (done.returncode, done.stdout) == (2, b"")
    assert f"'{option}': \"{value}\"".encode() in done.stderr


def test_each_signal_arrives_once_whether_it_is_sent_to_the_wrapper_or_to_its_group():
    with begin(sys.executable, "-S", "-c", COUNTER, start_new_session=True) as wrapper:
        assert wrapper.stdout.readline() == "ready\n"
        for send, number in ((os.kill, signal.SIGTERM), (os.killpg, signal.SIGUSR1), (os.kill, signal.SIGTERM)):
            send(wrapper.pid, number)
            assert wrapper.stdout.readline() == f"{number.name}\n"
        wrapper.send_signal(signal.SIGUSR2)
        assert (wrapper.stdout.read(), wrapper.wait()) == ("", 0)


def test_the_command_has_the_terminal_and_gets_one_interrupt():
    ours, theirs = pty.openpty()
    script = f"open('/dev/tty').readline()\n{COUNTER}"
    with begin(sys.executable, "-S", "-c", script, before=("setsid", "--ctty"), stdin=theirs) as wrapper:
        os.write(ours, b"a line\n")
        assert wrapper.stdout.readline() == "ready\n"
        os.write(ours, b"\x03")
        assert wrapper.stdout.readline() == "SIGINT\n"
        wrapper.send_signal(signal.SIGUSR2)
        assert (wrapper.stdout.read(), wrapper.wait()) == ("", 0)


@pytest.mark.parametrize("end", ["exit", "wrapper killed", "subreaper killed"])
def test_no_process_is_left(end):
    with begin("sh", "-c", FAMILY) as wrapper:
        family = [psutil.Process(int(wrapper.stdout.readline())) for _ in range(3)]
        if end == "exit":
            wrapper.stdin.close()
        else:
            (wrapper if end == "wrapper killed" else family[-1].parent()).kill()
        wait_for("their end", lambda: not any(process.is_running() for process in family), 30)


def test_a_folder_that_cannot_be_made_costs_only_the_api(tmp_path):
    (tmp_path / "file").touch()
    done = run("--dir", "file/x", "sh", "-c", "echo ran $SLURM_POWER_RUN")
    assert (done.returncode, done.stdout) == (0, b"ran\n")
    assert b"name another folder with --dir" in done.stderr


def test_with_no_slurm_and_no_daemon_to_be_reached_the_command_still_runs():
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "0", "SLURM_POWER_CONF": "/nonexistent/slurm-power.toml"}
    done = run("sh", "-c", "echo ran; exit 4", env=os.environ | job)
    assert (done.returncode, done.stdout) == (4, b"ran\n")
    assert b"job 7 failed with exit status 4" in done.stderr


@pytest.mark.parametrize(("visible", "expected"), [(None, True), ("0", True), ("", False), ("-1", False)])
def test_a_command_that_hides_its_hosts_gpus_is_not_judged_by_them(tmp_path, monkeypatch, visible, expected):
    monkeypatch.setattr(probe, "_DRIVER_FILE", tmp_path)
    assert probe.expects_gpus({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}) == expected


def test_a_hang_leaves_the_stacks_of_a_program_with_a_copy_of_the_api(tmp_path):
    for source in (api.__file__, Path(__file__).with_name("stepper.py")):
        shutil.copy(source, tmp_path)
    (tmp_path / "state-0").mkdir()
    (tmp_path / "state-0/do-0").write_text("hang")
    no_gpus = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = run("--hang-after", "1s", os.environ.get("OLD_PYTHON", sys.executable), "-S", "stepper.py", "9", env=no_gpus)
    assert done.returncode == 75
    assert b"hung; no requeue: it is not a Slurm job" in done.stderr
    (stacks,) = tmp_path.glob(".slurm-power/*/*/*")
    assert "in stuck_in_a_collective" in stacks.read_text()


def test_by_default_a_quiet_program_is_reported_and_left_to_finish(tmp_path):
    shutil.copy(api.__file__, tmp_path)
    wrapper = (
        "from slurm_power.job import environment as e; e.HANG_AFTER_S = 1; import slurm_power.cli.main as m; m.main()"
    )
    argv = [sys.executable, "-c", wrapper, "run", sys.executable, "-Sc", "import api; api.step(1); input()"]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "env": os.environ | {"CUDA_VISIBLE_DEVICES": ""}}
    with subprocess.Popen(argv, **pipes) as process:
        deadline = threading.Timer(60, process.kill)
        deadline.start()
        warnings = [process.stderr.readline() for _ in range(2)]
        has_stacks = any(tmp_path.glob(".slurm-power/*/stacks-*/*"))
        said = process.communicate(b"\n")[1]
        deadline.cancel()
    assert all(b"the job goes on" in line for line in warnings)
    assert (has_stacks, process.returncode, b"the command finished" in said) == (True, 0, True)
    assert not (tmp_path / ".slurm-power").exists()


def test_a_command_that_finishes_while_its_hang_is_reported_has_finished(tmp_path):
    shutil.copy(api.__file__, tmp_path)
    wrapper = (
        "from slurm_power.job.ending import AttemptEnd as E; from slurm_power.cli.main import main; real = E._report; "
        "E._report = lambda self, *a, **k: (open('go', 'w'), self._child.wait(), real(self, *a, **k)); main()"
    )
    program = "import api, os, time; api.step(1)\nwhile not os.path.exists('go'): time.sleep(0.1)"
    argv = [sys.executable, "-c", wrapper, "run", "--hang-after", "1s", sys.executable, "-Sc", program]
    done = subprocess.run(argv, capture_output=True, timeout=60, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert b"the command hung" in done.stderr
    assert (done.returncode, done.stderr.endswith(b"the command finished\n")) == (0, True)


def test_a_suspension_during_a_probe_does_not_count_towards_a_hang(tmp_path):
    shutil.copy(api.__file__, tmp_path)
    wrapper = """
import os
from slurm_power.cli.main import main
from slurm_power.job.probe import Sampler
look, looks = Sampler.all_nodes, []
def all_nodes(sampler):
    print("look", flush=True)
    if not looks:
        looks.append(os.system(f"kill -STOP {os.getpid()}; sleep 1; kill -CONT {os.getpid()}"))
    return look(sampler)
Sampler.all_nodes = all_nodes
main()
"""
    program = "import api, time; api.step(1); time.sleep(600)"
    argv = [sys.executable, "-c", wrapper, "run", "--hang-after", "1s", sys.executable, "-Sc", program]
    done = subprocess.run(argv, capture_output=True, timeout=60, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, done.stdout.count(b"look") >= 3) == (75, True)  # A hang takes two after the suspension.


def test_a_signal_that_the_command_has_long_outlived_is_not_its_end(tmp_path):
    shutil.copy(api.__file__, tmp_path)
    wrapper = (
        "from slurm_power.job import ending; from slurm_power.cli.main import main; ending._SIGNAL_LASTS_S = 0; main()"
    )
    program = (
        "import api, os, signal, time; signal.signal(1, lambda *_: 0); time.sleep(0.2); os.killpg(0, 1); "
        "api.step(1); time.sleep(600)"
    )
    argv = [sys.executable, "-c", wrapper, "run", "--hang-after", "1s", sys.executable, "-Sc", program]
    no_gpus = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(argv, capture_output=True, timeout=60, env=no_gpus, start_new_session=True)
    assert b"the command hung" in done.stderr
