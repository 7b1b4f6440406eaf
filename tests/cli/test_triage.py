import bz2
import gzip
import json
import lzma
import subprocess
import sys
import tracemalloc
import zlib

import pytest

from slurm_power.cli.main import main

ECC = "NVRM: Xid (PCI:0000:18:00): 48, pid=9, name=train, DBE"
GONE = "NVRM: Xid (PCI:0000:2a:00): 79, GPU has fallen off the bus."
MESSAGES = [ECC, "usb 1-1: new device", "NVRM: Xid (PCI:0000:18:00): 45, Ch 00000001", ECC]
FINDINGS = [("xid48", "0000:18:00", "requeue", 2), ("xid45", "0000:18:00", "ignore", 1)]
DMESG = "".join(f"[    5.00000{number}] {message}\n" for number, message in enumerate(MESSAGES))
KERNEL = {"__CURSOR": "s=1", "__REALTIME_TIMESTAMP": "1772528400000001", "_TRANSPORT": "kernel", "_HOSTNAME": "n1"}
# A user's program that calls itself "kernel", with a message that imitates the fields of another record.
IMPOSTOR = {
    **KERNEL,
    "_TRANSPORT": "syslog",
    "SYSLOG_IDENTIFIER": "kernel",
    "MESSAGE": f"{GONE}\n\n_TRANSPORT=kernel\nMESSAGE={GONE}\n\n",
}
RECORDS = [IMPOSTOR, *({**KERNEL, "MESSAGE": message} for message in MESSAGES)]


def exported(record):
    fields = [
        f"{key}\n".encode() + len(value).to_bytes(8, "little") + value.encode()
        if "\n" in value
        else f"{key}={value}".encode()
        for key, value in record.items()
    ]
    return b"\n".join(fields) + b"\n\n"


SAVED = {
    "dmesg": DMESG.encode(),
    "no last newline": DMESG.rstrip().encode(),
    "windows": DMESG.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": DMESG.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 with no mark": DMESG.encode("utf-16-be"),
    "carriage returns": DMESG.replace("\n", "\r").encode(),
    "colours": DMESG.replace("[ ", "\x1b[32m[ ").replace("NVRM", "\x1b[0m\x1b[33mNVRM\x1b[0m").encode(),
    "after a crash": b"\0" * 5000 + DMESG.encode() + b"caf\xe9\n",
    "kmsg": "".join(f"4,1,5,-;{message}\n SUBSYSTEM=pci\n" for message in MESSAGES).encode(),
    "gzip": gzip.compress(DMESG.encode()),
    "bzip2": bz2.compress(DMESG.encode()),
    "xz": lzma.compress(DMESG.encode()),
    "xz streams": lzma.compress(DMESG[:50].encode()) + bytes(8) + lzma.compress(DMESG[50:].encode()),
    "json": "\n".join(map(json.dumps, RECORDS)).encode(),
    "json-seq": "".join(f"\x1e{json.dumps(record)}\n" for record in RECORDS).encode(),
    "json bytes": "\n".join(json.dumps({**r, "MESSAGE": list(r["MESSAGE"].encode())}) for r in RECORDS).encode(),
    "export": b"".join(map(exported, RECORDS)),
    "gzip export": gzip.compress(b"".join(map(exported, RECORDS))),
}


@pytest.fixture
def triage(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("SLURM_POWER_CONF", str(tmp_path / "site.toml"))

    def run(data, *options, status=0):
        (tmp_path / "log").write_bytes(data)
        with pytest.raises(SystemExit) as ended:
            main(["triage", str(tmp_path / "log"), *options])
        output = capsys.readouterr()
        assert ended.value.code == status, output.err
        return json.loads(output.out) if "--json" in options else output.out + output.err

    return run


def findings(answer):
    return [(f["code"], f["pci"], f["action"], f["count"]) for f in answer["findings"]]


@pytest.mark.parametrize("form", SAVED)
def test_every_way_of_saving_gives_the_same_answer(triage, form):
    answer = triage(SAVED[form], "--json")
    assert (answer["schema"], answer["action"], findings(answer), answer["warnings"]) == (1, "requeue", FINDINGS, [])


def test_a_pipe_is_read(tmp_path):
    command = [sys.executable, "-m", "slurm_power", "triage", "-", "--json"]
    environment = {"SLURM_POWER_CONF": str(tmp_path / "none")}
    result = subprocess.run(command, input=SAVED["gzip"], capture_output=True, check=True, env=environment)
    assert findings(json.loads(result.stdout)) == FINDINGS


def test_it_says_what_happened_and_what_to_do_with_log_text_escaped(triage):
    text = triage(DMESG.replace("train", "\x1b]0;x\x07").encode())
    assert text.startswith("requeue: Drain the node, and requeue the jobs on the GPU at 0000:18:00.")
    assert "uncorrectable ECC error" in text
    assert "slurm-power reset" in text
    assert r"name=\x1b]0;x\x07" in text


def test_the_sites_table_is_used_despite_a_mistake_elsewhere(triage, tmp_path):
    (tmp_path / "site.toml").write_text('mode = "on"\n[kernel_log.actions]\nxid48 = "drain"\n')
    answer = triage(SAVED["dmesg"], "--json")
    assert (answer["action"], answer["findings"][0]["is_overridden"]) == ("drain", True)


def test_a_mistake_in_the_sites_table_is_reported(triage, tmp_path):
    (tmp_path / "site.toml").write_text('[kernel_log.actions]\nxid48 = "dran"\n')
    assert 'site.toml:2: kernel_log.actions.xid48: "dran"' in triage(SAVED["dmesg"], status=1)


@pytest.mark.parametrize(
    ("data", "warning"),
    [
        (b"", "the log is empty"),
        (b"-- No entries --\n", "the log is empty"),
        (
            b"Hint: You are not seeing messages\r\n      of others.\r\n-- Logs begin --\r\n-- No entries --\r\n",
            "is empty",
        ),
        (f"Mar  3 10:00:00 n1 app: {GONE}\n".encode(), "not counted: 1; the first is line 1"),
        (b'{"MESSAGE": "cut sho', "not valid JSON were skipped: 1"),
    ],
)
def test_a_clean_verdict_says_what_it_could_not_use(triage, data, warning):
    answer = triage(data, "--json")
    assert (answer["action"], answer["findings"]) == ("ignore", [])
    assert warning in answer["warnings"][0]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (SAVED["gzip"][:-12], "damaged or cut short"),
        (SAVED["export"][:150], "damaged or cut short"),
        (b"LPKSHHRH" + bytes(200), "journalctl --file"),
        (b"\x28\xb5\x2f\xfd", "zstdcat"),
        (b"PK\x03\x04", "unpack it"),
        (json.dumps(RECORDS[1], indent=1).encode(), "journalctl -k -o json"),
        (bytes(range(256)) * 9, "is not text"),
    ],
    ids=["gzip", "export", "journal", "zstd", "zip", "pretty", "binary"],
)
def test_what_cannot_be_read_is_never_called_healthy(triage, data, message):
    assert message in triage(data, status=1)


def test_an_xz_file_cannot_ask_for_gigabytes(triage):
    data = bytearray(SAVED["xz"])
    data[16] = 40  # a dictionary of 4 GB, in the first block's header
    data[20:24] = zlib.crc32(data[12:20]).to_bytes(4, "little")
    assert "needs over 128 MB to unpack" in triage(data, status=1)
    assert "cut short" in triage(SAVED["xz"][:-20], status=1)


def test_a_huge_line_costs_little_memory_and_hides_nothing(triage):
    data = gzip.compress(b"x" * 30_000_000 + f"{GONE}\n{DMESG}".encode())
    triage(b"")
    tracemalloc.start()
    answer = triage(data, "--json")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert findings(answer) == FINDINGS
    assert peak_bytes < 5_000_000
