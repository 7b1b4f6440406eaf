"""The jobs' summaries, through a real slurmdbd and MariaDB of the test's own."""

import base64
import gzip
import json
import os
import pwd
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from slurm_power.lab import cluster
from slurm_power.lab.layout import find
from slurm_power.recorder import sacct_comments
from slurm_power.slurm import accounting
from slurm_power.slurm.records import SlurmError

SPEC = {"nodes": 2}
pytestmark = pytest.mark.skipif(not (find("slurmdbd") and find("mariadbd")), reason="needs slurmdbd and mariadb-server")
JOBSTATS = "JS1:" + base64.b64encode(gzip.compress(b'{"nodes": {"n1": {"cpus": 4}}}', mtime=0)).decode()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(site, *argv):
    with (site.lab.logs / f"{argv[0]}.log").open("ab") as log:
        server = subprocess.Popen([find(argv[0]), *argv[1:]], env=site.environment, stdout=log, stderr=log)
    try:
        yield
    finally:
        server.terminate()
        server.wait()


@pytest.fixture(scope="module")
def site(shared_site):
    site, lab, user = shared_site, shared_site.lab, pwd.getpwuid(os.geteuid()).pw_name
    data, sql_port, port = lab.folder / "mariadb", free_port(), free_port()
    own = ("--no-defaults", f"--datadir={data}", f"--user={user}", "--innodb-flush-log-at-trx-commit=0")
    address = (f"--socket={data}/sock", f"--port={sql_port}")
    site.run("mariadb-install-db", *own, "--skip-test-db")
    (lab.etc / "slurmdbd.conf").touch(0o600)
    (lab.etc / "slurmdbd.conf").write_text(
        f"AuthInfo=socket={lab.run_dir}/munge.sock\nDbdHost=localhost\nDbdAddr=127.0.0.1\nDbdPort={port}\n"
        f"CommunicationParameters=NoInAddrAny\nSlurmUser={user}\nPidFile={lab.run_dir}/slurmdbd.pid\n"
        f"StorageType=accounting_storage/mysql\nStorageHost=127.0.0.1\nStoragePort={sql_port}\n"
        "StorageUser=slurm\nStoragePass=slurm\n"
    )
    accounting = (
        "AccountingStorageType=accounting_storage/slurmdbd\nAccountingStorageHost=127.0.0.1\n"
        f"AccountingStoragePort={port}\nAccountingStoragePass={lab.run_dir}/munge.sock\n"
    )
    sql = "CREATE DATABASE slurm_acct_db; GRANT ALL ON *.* TO slurm@localhost IDENTIFIED BY 'slurm'"
    with ExitStack() as stack:
        stack.enter_context(serving(site, "mariadbd", *own, *address, "--bind-address=127.0.0.1"))
        site.until("MariaDB", lambda: not site.attempt("mariadb", "--no-defaults", address[0], "-e", sql).returncode)
        stack.enter_context(serving(site, "slurmdbd", "-D"))
        site.until("slurmdbd", lambda: " started" in (lab.logs / "slurmdbd.log").read_text())
        (lab.folder / "state/slurmctld/clustername").unlink()  # From 24.11, slurmdbd gives the cluster its id.
        site.edit_slurm_conf(lambda text: text + accounting)
        site.first_config += "\n[recorder]\nsacct_delay_s = 3\nsacct_per_minute = 600\n"
        site.reset()
        yield site
    shutil.rmtree(data)


def comments(site, job, *more):
    """AdminComment and SystemComment, of each record."""
    shown = site.run("sacct", "-XnP", f"--jobs={job}", "--format=AdminComment,SystemComment", *more)
    return [tuple(line.split("|")) for line in shown.splitlines()]


def summed(site, job):
    return site.until(f"the summary of {job}", lambda: [c for c in comments(site, job) if "slurm-power(" in str(c)])[0]


def writes(site, text):
    shown = site.run("sacctmgr", "-nP", "show", "transactions", "format=Info")
    return shown.count(text)


def test_a_summary_follows_the_filters_note_once_despite_a_requeue_and_a_restart(site):
    site.cli("lab", "fault", "n2", "hot", "--gpu", 1)
    job = site.start("-N2", "--gres=gpu:2", "--gpu-power=411W", script="srun slurm-power lab train")
    site.run("scontrol", "requeue", str(job))
    site.wait_state(job, "PENDING", 1)
    witness = site.submit("--gres=gpu:1", "--wrap", "true")
    summed(site, witness)
    assert "slurm-power(" not in str(comments(site, job, "--duplicates"))

    site.run("scontrol", "update", f"JobId={job}", "StartTime=now")
    site.until("a lag", lambda: site.json("job", job)["lagging"]["count"])
    site.cancel(job)
    site.ended_report(job)
    site.cli("lab", "kill", "recorder")
    cluster.start(site.lab, "recorder")
    admin, system = summed(site, job)
    assert admin.lower().startswith("gpu-power=411w power-tier=normal slurm-power(cap=411w energy=")
    assert ("lag=n2/gpu1:30% attempts=2)" in admin, "held=flag:" in admin, system) == (True, True, "")

    site.cli("lab", "kill", "recorder")
    cluster.start(site.lab, "recorder")
    summed(site, site.submit("--gres=gpu:1", "--wrap", "true"))
    assert (writes(site, "cap=411w"), str(comments(site, job, "--duplicates")).count("slurm-power(")) == (1, 1)


@pytest.mark.parametrize("theirs", [JOBSTATS, "JS1:Short", json.dumps({"node": "A"}), "See Ticket 7", "billed to ml"])
def test_what_others_wrote_is_kept_to_the_letter(site, theirs):
    job = site.start("--gres=gpu:1")
    site.run("scontrol", "update", f"JobId={job}", f"AdminComment={theirs}")
    site.cancel(job)
    admin, system = summed(site, job)
    if system:
        assert (admin, theirs != "billed to ml") == (theirs, True)
    else:
        assert (admin.startswith(f"{theirs} slurm-power("), " " in theirs and "{" not in theirs) == (True, True)


@pytest.mark.parametrize("theirs", ["billed to ml", "js1:short", "a|b, c"])
def test_a_write_that_comes_between_our_read_and_our_write_is_put_back(site, monkeypatch, theirs):
    job, other = (site.submit("--wrap", "true") for _ in range(2))  # With no GPU, the recorder leaves them alone.
    slurm, line = site.slurm, "slurm-power(dimmed=0s)"
    site.until(
        "their ends", lambda: sum(bool(j.ended_at) for j in accounting.jobs(slurm, [f"{job},{other}"]).values()) == 2
    )
    accounted, write = accounting.jobs(slurm, [str(job)])[job], accounting.write_comment

    def interrupted(slurm, label, field, text):
        monkeypatch.undo()
        write(slurm, label, field, theirs)
        write(slurm, str(other), field, "not this one")
        write(slurm, label, field, text)

    monkeypatch.setattr(accounting, "write_comment", interrupted)
    with pytest.raises(SlurmError, match="has been put back"):
        sacct_comments._write(slurm, accounted, line, "AdminComment", keeps_case=False)
    assert accounting.read_comment(slurm, str(job), "AdminComment") == theirs
    sacct_comments._write(slurm, accounted, line, "AdminComment", keeps_case=False)
    fields = [accounting.read_comment(slurm, str(job), field) for field in ("AdminComment", "SystemComment")]
    assert " ".join(fields).strip() == f"{theirs} {line}"


def test_each_part_of_an_array_or_heterogeneous_job_gets_its_own(site):
    array = site.submit("--array=1-2", "--gres=gpu:1", "--wrap", "sleep $((SLURM_ARRAY_TASK_ID * 8 - 7))")
    het = site.submit("--gres=gpu:1", "--gpu-power=301W", ":", "--gres=gpu:1", "--gpu-power=302W", "--wrap", "true")
    for part in (f"{array}_1", f"{array}_2", f"{het}+0", f"{het}+1"):
        report = site.ended_report(part)
        assert f"(cap={report['cap_w']}w energy={report['energy_j'] / 3600:.1f}wh " in summed(site, part)[0]
    assert len(set(comments(site, array))) == len(set(comments(site, het))) == 2
