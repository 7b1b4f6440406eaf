"""A new Debian root that runs as a host of its own, with a real Slurm, emulated GPUs, and no network or systemd."""

import contextlib
import platform
import shutil
import subprocess
from pathlib import Path

import psutil

from slurm_power.lab.build import build_hardware
from slurm_power.lab.cluster import wait_for
from slurm_power.lab.gpu_board import LIBRARY, GpuBoard
from slurm_power.lab.layout import Lab, LabSpec

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin"
SLURM_CONF = """\
ClusterName=packages
SlurmctldHost=n1(127.0.0.1)
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
SlurmctldLogFile=/var/log/slurm/slurmctld.log
SlurmdLogFile=/var/log/slurm/slurmd.log
MailProg=/bin/true
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SchedulerParameters=batch_sched_delay=0
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
PriorityType=priority/multifactor
GresTypes=gpu
NodeName=n1 NodeAddr=127.0.0.1 CPUs=8 Gres=gpu:2
PartitionName=gpu Nodes=n1 Default=YES
"""
CONFIG = f"""\
mode = "enforce"

[controller]
hosts = "127.0.0.1"

[agent]
nvml_library = "/lab/nodes/n1/{LIBRARY}"
kernel_log = "/lab/nodes/n1/kernel.log"
nvml_timeout_s = 30

[checks.infiniband]
sysfs = "/lab/nodes/n1/infiniband"
"""
DAEMONS = ("recorder", "watchdog", "prioritizer", "agent")


def make_root(root, *packages):
    """Of this machine's release, since the packages are built for its Python."""
    settings = root.with_suffix(".apt")  # mmdebstrap does not read this machine's own.
    settings.write_text(subprocess.check_output(["apt-config", "dump", "Acquire::http"], text=True))
    include = ",".join(("python3", "slurmctld", "slurmd", "slurm-client", "munge", "procps", *packages))
    options = ("--quiet", "--mode=root", "--variant=apt", f"--aptopt={settings}", "--dpkgopt=force-unsafe-io")
    suite = platform.freedesktop_os_release()["VERSION_CODENAME"]
    # If it is interrupted, its mounts of this machine's folders must not stay in a root that is about to be deleted.
    apart = ("unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc")
    subprocess.run([*apart, "mmdebstrap", *options, f"--include={include}", suite, root], check=True)


class Host:
    def __init__(self, root, init_pid):
        self.root, self._init_pid = root, init_pid

    def path(self, name):
        return self.root / name.lstrip("/")

    def argv(self, script):
        enter = ("nsenter", f"--target={self._init_pid}", "--mount", "--net", "--pid", "--uts", "--root", "--wd")
        return [*enter, "env", "-i", f"PATH={PATH}", "SLURM_CONF=/etc/slurm/slurm.conf", "sh", "-ec", script]

    def attempt(self, script):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.run(self.argv(script), text=True, timeout=900, **streams)

    def run(self, script):
        done = self.attempt(script)
        assert done.returncode == 0, done.stdout
        return done.stdout

    def until(self, script):
        wait_for(script, lambda: self.attempt(script).returncode == 0, 180, every_s=1)

    def dpkg(self, option, *packages):
        """Our scripts never fail, so only their words can tell."""
        for package in (package for package in packages if isinstance(package, Path)):
            shutil.copy(package, self.path("/tmp"))
        output = self.run(f"cd /tmp; dpkg {option} {' '.join(getattr(p, 'name', p) for p in packages)}")
        assert not [word for word in ("Traceback", "not finished", "are left", "warning") if word in output], output
        return output

    def files(self):
        """Those where a package could leave something."""
        return set(
            self.run(
                "find /usr /opt /etc/slurm /etc/systemd /var/lib/slurm-power /run/slurm-power 2>&- | grep -v pyc"
            ).split()
        )

    def limits_w(self):
        return [gpu.limit_mw // 1000 for gpu in GpuBoard(self.path("/lab/nodes/n1")).read()]

    def start_slurm(self):
        self.run("slurmctld; slurmd")
        self.until("scontrol show slurmd && sinfo -h -o %t | grep -xE 'idle|mix'")

    def stop_slurm(self):
        self.run("scontrol shutdown")
        self.until("! pgrep -x 'slurmctld|slurmd'")

    def start_daemons(self):
        self.run(
            f"for d in {' '.join(DAEMONS)}; do setsid slurm-power $d >>/var/log/$d.log 2>&1 & echo $!; done >/run/pids"
        )
        self.until("slurm-power events && pgrep -f slurm_power.gpu.nvml")

    def stop_daemons(self):
        self.run("kill $(cat /run/pids)")
        self.until("! ps -p $(paste -sd, /run/pids)")

    def add_lines(self, lines):
        for line in lines:
            with self.path(f"/etc/slurm/{line['file']}").open("a") as file:
                print(line["line"], file=file)
        self.stop_slurm()
        self.start_slurm()


@contextlib.contextmanager
def booted(root):
    build_hardware(Lab(root / "lab"), LabSpec(nodes=1, gpus=2, run_dir=str(root / "lab/run")))
    (root / "etc/hosts").write_text("127.0.0.1 localhost n1\n")
    (root / "etc/slurm/slurm.conf").write_text(SLURM_CONF)
    (root / "etc/slurm/gres.conf").write_text("Name=gpu File=/lab/nodes/n1/dev/nvidia[0-1]\n")
    (root / "etc/slurm/plugstack.conf").touch()
    is_22_05 = subprocess.check_output(["chroot", root, "slurmd", "-V"], text=True).split()[1].startswith("22.")
    # 22.05 cannot do without a plugin, but leaves this one unused.
    (root / "etc/slurm/cgroup.conf").write_text(f"CgroupPlugin={'cgroup/v1' if is_22_05 else 'disabled'}\n")
    # The first process reaps orphans, and its end is that of every other.
    init = "import signal, sys; signal.signal(signal.SIGCHLD, signal.SIG_IGN); print(flush=True); sys.stdin.read()"
    # With only 127.0.0.1, the C library takes a host to have no IPv4, and Slurm can look up no address.
    boot = f"""
        hostname n1; ip link set lo up; ip address add 127.0.0.2/8 dev lo
        mount --bind {root} {root}; mount -t proc proc {root}/proc; mount -rt sysfs sysfs {root}/sys
        exec chroot {root} /usr/bin/python3 -c '{init}'"""
    unshare = ("unshare", "--mount", "--net", "--pid", "--uts", "--fork", "--kill-child", "sh", "-ec", boot)
    with subprocess.Popen(unshare, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            host = Host(root, psutil.Process(process.pid).children()[0].pid)
            host.run("useradd -m user1; install -d -o munge /run/munge")
            host.run("setpriv --reuid munge --regid munge --init-groups munged")
            yield host
        finally:
            process.kill()
