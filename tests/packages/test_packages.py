"""The packages in a new Debian root that has no compiler, pip, network or systemd. tests/vm has them under systemd."""

import json
import shlex
import shutil
import subprocess
import sys

from slurm_power.slurm.plugin import plugin_release
from tests.packages.conftest import CHECKOUT
from tests.packages.host import CONFIG, PATH, booted, make_root

LIB = "/usr/lib/slurm-power"
MAX_NODE_BYTES = 120e6
OLD_RELEASE = "630d3f1"
NAMED_BY_SLURM = {f"/etc/slurm/{name}" for name in ("power-prolog.sh", "power-epilog.sh", "job_submit.lua")}
NEEDS_MORE = "slurm-power simulate power --duration 60s"
WAIT = """slurm-power run -- sh -c 'touch began; until [ -e end ]; do sleep 1; done; echo cap $SLURM_POWER_CAP_W'"""
# With no agent, each run needs nearly all of the package. The launcher hides a failure from Slurm, but logs it.
# Its time limit is lifted, since this is no test of the machine's speed.
HOOKS = """
printf '#!/bin/sh\\necho "$*"\\n' >/usr/local/bin/logger
printf '#!/bin/sh\\n[ $1 = -k ] || exec /usr/bin/timeout "$@"; shift 3; exec "$@"\\n' >/usr/local/bin/timeout
chmod +x /usr/local/bin/logger /usr/local/bin/timeout
job=$(sbatch --parsable -o /dev/null --gres=gpu:1 --wrap 'touch /run/began; sleep 1d')
until [ -e /run/began ]; do sleep 1; done
export SLURMD_NODENAME=n1 SLURM_JOB_ID=$job SLURM_JOB_UID=0 SLURM_JOB_PARTITION=gpu SLURM_JOB_GPUS=1
export SPANK__SLURM_SPANK_OPTION_gpupower_gpu_power=250W
limit() { python3 -c "import ctypes as c; n = c.CDLL('/lab/nodes/n1/libnvidia-ml.so.1'); n.nvmlInit_v2()
g, w = c.c_void_p(), c.c_uint(); n.nvmlDeviceGetHandleByIndex_v2(0, c.byref(g))
n.nvmlDeviceGetPowerManagementLimit(g, c.byref(w)); print(w.value // 1000)"; }
until [ -e /run/enough ]; do for hook in epilog prolog; do /usr/local/lib/slurm-power/$hook; limit; done; done
scancel $job
while squeue -h -j $job | grep -q .; do sleep 1; done
rm /usr/local/bin/logger /usr/local/bin/timeout
"""


def as_user(script):
    return f"runuser -u user1 -- sh -ec {shlex.quote('cd; ' + script)}"


def put_in_service(host):
    host.path("/etc/slurm/slurm-power.toml").write_text(CONFIG)
    host.start_slurm()
    first = json.loads(host.run("slurm-power install --json"))
    assert (first["changed"], first["roles"]) == (True, ["controller", "node"])
    host.add_lines(first["lines_to_add"])


def start_wrapped_job(host):
    host.path("/home/user1/job.sh").write_text(f"#!/bin/sh\n{WAIT}\n")
    job_id = host.run(as_user("sbatch --parsable -o out --gres=gpu:1 --gpu-power=300W job.sh")).strip()
    host.until("test -e /home/user1/began")
    return job_id


def end_wrapped_job(host, job_id):
    host.run("touch /home/user1/end")
    host.until(f"squeue -h -t all -j {job_id} -o %T | grep -vE 'RUNNING|COMPLETING'")
    output = host.run(f"squeue -h -t all -j {job_id} -o %T; cat /home/user1/out")
    assert (output.split()[0], "cap 300" in output, "Traceback" in output) == ("COMPLETED", True, False), output


def test_with_no_slurm_running_it_installs_upgrades_and_leaves_nothing(host, debs, newer_debs):
    assert host.attempt(
        "command -v cc || command -v gcc || python3 -m pip -V || grep -v lo: /proc/net/route | grep 0"
    ).returncode
    before = host.files()
    assert "run: slurm-power install" in host.dpkg("-i", debs[0])
    assert size_of(host) < MAX_NODE_BYTES
    assert host.run(f"find {LIB} -name scipy -o -name highspy -o -name matplotlib -o -name PIL") == ""
    assert "install the package slurm-power beside" in host.attempt(NEEDS_MORE).stdout
    host.run("slurm-power --help; slurm-power manual; slurm-power completion bash")
    host.dpkg("-i", debs[1])
    host.run(as_user(f"{NEEDS_MORE} --plot power.png"))
    host.run(f"{LIB}/current/bin/python -c 'import slurm_power.meters.snmp, slurm_power.meters.modbus'")
    host.run(f"{LIB}/current/bin/python -c 'import slurm_power.planning.calibration.offset, scipy.special'")

    host.dpkg("-i", *newer_debs)
    assert host.run("slurm-power --version").startswith("slurm-power 9")
    host.dpkg("-P", "slurm-power")
    assert size_of(host) < MAX_NODE_BYTES
    host.dpkg("-P", "slurm-power-node")
    assert host.files() == before
    assert not host.path(LIB).exists()


def size_of(host):
    return int(host.run(f"du -sB1 {LIB}").split()[0])


def test_the_node_package_alone_serves_jobs_through_its_upgrade_and_its_removal(host, debs, newer_debs):
    before = host.files()
    host.dpkg("-i", debs[0])
    put_in_service(host)
    host.start_daemons()
    again = json.loads(host.run("slurm-power install --json"))
    assert (again["changed"], again["lines_to_add"]) == (False, [])
    host.until("slurm-power doctor")
    job_id = start_wrapped_job(host)
    assert host.limits_w() == [700, 300]
    host.until(as_user(f"slurm-power job {job_id} | grep 300; slurm-power status || true") + " | grep 'mode enforce'")

    host.stop_daemons()
    with subprocess.Popen(host.argv(HOOKS), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as hooks:
        try:
            output = hooks.stdout.readline()
            host.dpkg("-i", newer_debs[0])
        finally:
            host.run("touch /run/enough")
        output += hooks.stdout.read()
    assert output == "700\n250\n" * max(2, output.count("250"))
    assert host.run(f"grep -c $(readlink {LIB}/current) /usr/local/lib/slurm-power/prolog") == "1\n"
    assert len(host.run(f"find {LIB}/build-* -maxdepth 0 -type d").split()) == 2  # The wrapper still runs the old one.
    host.start_daemons()
    host.until("slurm-power doctor")
    assert host.limits_w() == [700, 300]

    host.stop_daemons()
    assert "Keeping /etc/slurm/power-prolog.sh" in host.dpkg("-r", "slurm-power-node")
    assert host.limits_w() == [700, 700]
    end_wrapped_job(host, job_id)
    assert host.path("/etc/slurm/slurm-power.key").exists()
    host.dpkg("-P", "slurm-power-node")
    assert host.files() - before == NAMED_BY_SLURM
    host.stop_slurm()
    host.start_slurm()
    # Until its line is taken out, srun first says that the plugin is missing.
    assert host.run(as_user("srun --gres=gpu:1 echo it runs")).endswith("it runs\n")
    assert "drain" not in host.run("sinfo -h -o %T")


def test_with_slurm_down_an_upgrade_finishes_and_a_new_slurm_gets_its_plugin(host, debs, newer_debs):
    host.dpkg("-i", debs[0])
    put_in_service(host)
    host.stop_slurm()
    assert "slurmctld does not answer" in host.dpkg("-i", newer_debs[0])
    assert len(host.run(f"find {LIB}/build-* -maxdepth 0 -type d").split()) == 1

    # A stand-in for the package of another release, which brings only its number.
    control = "Package: slurm-client\nVersion: 99\nArchitecture: all\nMaintainer: none\nDescription: none\n"
    for name, text in (("DEBIAN/control", control), ("usr/bin/sinfo", "#!/bin/sh\necho slurm 26.05.1\n")):
        host.path(f"/tmp/new/{name}").parent.mkdir(parents=True)
        host.path(f"/tmp/new/{name}").write_text(text)
    host.run("chmod +x /tmp/new/usr/bin/sinfo; dpkg-deb -b /tmp/new; dpkg -i /tmp/new.deb")
    assert plugin_release(host.path("/usr/local/lib/slurm-power/gpupower.so").read_bytes()) == (26, 5)

    host.run("sed -i s/26.05/31.05/ /usr/bin/sinfo")
    assert "has no plugin for Slurm 31.05" in host.attempt("slurm-power install").stdout
    host.dpkg("-P", "slurm-power-node")
    assert not host.path("/usr/local/lib/slurm-power").exists()


def test_the_deb_takes_over_from_install_sh_under_a_running_job(debs, work):
    make_root(root := work / "older", "gcc", "libc6-dev", "libslurm-dev", "python3-venv")
    old = subprocess.check_output(["git", "-C", CHECKOUT, "archive", "--prefix=old/", OLD_RELEASE])
    subprocess.run(["tar", "-xC", root], input=old, check=True)
    pip("download", "--dest", root / "wheels", root / "old", "hatchling")
    with booted(root) as host:
        host.path("/etc/slurm/slurm-power.toml").write_text(CONFIG)
        host.start_slurm()
        before = host.files()
        host.run("PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels /old/install.sh")
        subprocess.run(["dpkg", "-x", debs[0], host.path("/tmp/new")], check=True)
        host.add_lines(json.loads(host.run("/tmp/new/usr/bin/slurm-power install --dry-run --json"))["lines_to_add"])
        host.start_daemons()
        job_id = start_wrapped_job(host)

        host.dpkg("-i", debs[0])
        assert "/opt/" not in host.run("cat /usr/local/bin/slurm-power /usr/local/lib/slurm-power/*log")
        host.stop_daemons()
        host.start_daemons()
        host.until("slurm-power doctor")
        assert host.limits_w() == [700, 300]
        end_wrapped_job(host, job_id)
        host.run(f"{LIB}/activate")
        assert host.run("find /opt/slurm-power -mindepth 1 ! -type l") == ""
        host.stop_daemons()
        host.dpkg("-P", "slurm-power-node")
        assert host.files() - before == NAMED_BY_SLURM


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def test_the_ansible_role_changes_a_host_once(host, debs, work):
    pip("install", "--target", host.path("/ansible"), "ansible-core")
    shutil.copytree(CHECKOUT / "packaging/ansible", host.path("/play/roles"))
    host.path("/play/config.toml").write_text(CONFIG)
    host.path("/play/site.yml").write_text(
        "- {hosts: localhost, roles: [slurm_power], vars: {slurm_power_config: config.toml, slurm_power_packages: []}}"
    )
    host.dpkg("-i", debs[0])
    host.start_slurm()
    play = f"cd /play; HOME=/root LC_ALL=C.UTF-8 PATH={PATH} PYTHONPATH=/ansible python3 -m ansible playbook site.yml"
    assert "changed=2" in host.run(f"{play} --check")
    assert not host.path("/usr/local/lib/slurm-power").exists()
    output = host.run(play)
    assert ("changed=2" in output, "PrologFlags=Alloc" in output) == (True, True)
    assert "changed=0" in host.run(play)

    host.path("/play/config.toml").write_text(f'include = "tree.toml"\n{CONFIG}')
    host.path("/play/tree.toml").write_text('[[device]]\nname = "hall"\nbudget = "9kW"\n')
    host.run(f"{play} -e '{json.dumps({'slurm_power_includes': ['tree.toml']})}'")
    assert "devices: 1" in host.run("slurm-power config check")


def test_the_rpms_pass_rpmlint_and_unpack_to_a_tree_that_runs(host, rpms):
    lint = subprocess.run(
        ["rpmlint", "-r", CHECKOUT / "packaging/rpm/rpmlintrc", *rpms], capture_output=True, text=True
    )
    assert (lint.returncode, "0 errors, 0 warnings" in lint.stdout) == (0, True), lint.stdout
    assert int(subprocess.check_output(["rpm", "-qp", "--qf", "%{SIZE}", rpms[0]])) < MAX_NODE_BYTES
    host.path("/opt/tree").mkdir()
    for rpm in rpms:
        subprocess.run(f"rpm2cpio {rpm} | cpio -idm --quiet", shell=True, cwd=host.path("/opt/tree"), check=True)
    host.run(as_user(f"/opt/tree/usr/bin/{NEEDS_MORE}"))
    host.run("ln -s /opt/tree/usr/bin/slurm-power /usr/bin")
    put_in_service(host)
    job_id = start_wrapped_job(host)
    assert host.limits_w() == [700, 300]
    end_wrapped_job(host, job_id)
