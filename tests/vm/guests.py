"""QEMU guests, from outside: their power, their cables, and commands in them."""

import base64
import contextlib
import functools
import json
import re
import socket
import subprocess
import time
import uuid
from pathlib import Path

from slurm_power.lab.cluster import wait_for

CONTROLLER, NODES = "n1", ("n1", "n2", "n3")
COMMAND_S = 900  # An install takes minutes under software emulation.
_KVM_BOOT_S = 15
_QEMU = "qemu-system-x86_64 -machine q35 -nodefaults -display none -kernel vmlinuz"


@functools.cache
def _accelerator(folder):
    """/dev/kvm can open on a host that cannot run a guest. A kernel that does run ends here for want of a disk."""
    trial = [*_QEMU.split(), "-accel", "kvm", "-cpu", "host", "-no-reboot", "-serial", "stdio"]
    with contextlib.suppress(subprocess.TimeoutExpired):
        done = subprocess.run(
            [*trial, "-append", "console=ttyS0 panic=-1"],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_KVM_BOOT_S,
        )
        if b"Unable to mount root" in done.stdout:
            return "-accel kvm -cpu host"
    # An older one can run code on one CPU that the kernel has just patched on the other, and the guest then panics.
    version = re.search(r"(\d+)\.(\d+)", subprocess.check_output([trial[0], "--version"], text=True))
    assert tuple(map(int, version.groups())) >= (8, 1), (
        f"QEMU is {version[0]}, and with no KVM it must be 8.1 or later; Debian 12 has one in bookworm-backports"
    )
    return "-accel tcg -cpu Nehalem"


def _ask(path, /, *commands, timeout_s=COMMAND_S, **arguments):
    """QEMU and its guest agent speak the same protocol. The arguments and the answer are those of the last command."""
    requests = [{"execute": command} for command in commands]
    requests[-1] |= {"arguments": arguments, "id": str(uuid.uuid4())}
    with socket.socket(socket.AF_UNIX) as line, line.makefile("rb") as answers:
        line.settimeout(timeout_s)
        line.connect(str(path))
        line.sendall("".join(f"{json.dumps(request)}\n" for request in requests).encode())
        for text in answers:
            if requests[-1]["id"].encode() in text:  # Others are events, or were meant for a caller that gave up.
                answer = json.loads(text)
                assert "error" not in answer, answer
                return answer["return"]
    raise ConnectionError(f"{path} hung up")


class Guest:
    def __init__(self, folder: Path, name: str, bmc_port: int):
        self.name = name
        self._folder, self._bmc_port = folder, bmc_port
        self._process = None

    @property
    def log(self):
        """The console, with the whole journal on it, so that even a dead guest leaves its logs."""
        return self._folder / f"{self.name}.log"

    def _network(self):
        """The controller's QEMU is the switch. Nothing leads out, except from the controller to the BMCs' port."""
        card = "-device virtio-net-pci,romfile=,netdev={},mac=52:54:00:00:{}:0" + self.name[1:]
        cable = "-netdev dgram,id={},local.type=unix,local.path={},remote.type=unix,remote.path={}"
        if self.name != CONTROLLER:
            end = cable.format("cable", f"{self.name}.net", f"{self.name}.switch")
            return f"{end} {card.format('cable', '00')}".split()
        words = f"-netdev hubport,id=own,hubid=0 {card.format('own', '00')} {card.format('bmc', '01')}"
        for node in NODES[1:]:
            words += f" {cable.format(node, f'{node}.switch', f'{node}.net')}"
            words += f" -netdev hubport,id=port-{node},hubid=0,netdev={node}"
        relay = f"guestfwd=tcp:10.0.2.100:80-cmd:socat - TCP:127.0.0.1:{self._bmc_port}"
        return [*words.split(), "-netdev", f"user,id=bmc,restrict=on,{relay}"]

    def insert_new_disk(self):
        overlay = ["qemu-img", "create", "-q", "-f", "qcow2", "-b", "disk.raw", "-F", "raw", f"{self.name}.qcow2"]
        subprocess.run(overlay, cwd=self._folder, check=True)

    def power_on(self):
        name, cpus = self.name, 2 if self.name == CONTROLLER else 1
        options = f"""{_QEMU} {_accelerator(self._folder)} -initrd initrd.img -m 2048 -smp {cpus}
            -drive file={name}.qcow2,if=virtio,cache=unsafe -device virtio-rng-pci -qmp unix:{name}.qemu,server,nowait
            -chardev file,id=console,path={name}.log,append=on -serial chardev:console
            -chardev socket,id=agent,path={name}.agent,server=on,wait=off
            -device virtio-serial-pci -device virtserialport,chardev=agent,name=org.qemu.guest_agent.0"""
        kernel = f"""root=/dev/vda rw console=ttyS0 mitigations=off no_timer_check net.ifnames=0 quiet
            systemd.hostname={name} systemd.journald.forward_to_console=1"""
        argv = [*options.split(), *self._network(), "-append", " ".join(kernel.split())]
        with self.log.open("a") as log:
            self._process = subprocess.Popen(argv, cwd=self._folder, stdin=subprocess.DEVNULL, stderr=log)

    def power_off(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    @property
    def is_off(self):
        return not self._process or self._process.poll() is not None

    def _qemu(self, command, **arguments):
        return _ask(self._folder / f"{self.name}.qemu", "qmp_capabilities", command, **arguments)

    def _agent(self, command, **arguments):
        return _ask(self._folder / f"{self.name}.agent", f"guest-{command}", **arguments)

    def wait_booted(self):
        def answers():
            assert not self.is_off, f"QEMU has ended; see {self.log}"
            with contextlib.suppress(OSError):
                return self._agent("ping", timeout_s=5) == {}

        wait_for(f"{self.name} to boot", answers, COMMAND_S, every_s=1)
        state = self.attempt("systemctl is-system-running --wait").stdout
        assert state == "running\n", self.run("systemctl --failed")

    @contextlib.contextmanager
    def paused(self):
        """Afterwards its clock is set, as a hypervisor's tools would."""
        self._qemu("stop")
        try:
            yield
        finally:
            if not self.is_off:
                self._qemu("cont")
                self.run(f"date --set=@{time.time()}")

    @contextlib.contextmanager
    def unplugged(self):
        self._qemu("set_link", name="cable", up=False)
        try:
            yield
        finally:
            self._qemu("set_link", name="cable", up=True)

    def attempt(self, command, user="root", text=""):
        """This goes by a serial port, so it needs no network. `text` is the command's input."""
        argv = ["sh", "-ec", command]
        if user != "root":
            become = f"setpriv --reuid={user} --regid={user} --init-groups --reset-env env --chdir=/home/{user}"
            argv = [*become.split(), *argv]
        options = {"capture-output": True, "input-data": base64.b64encode(text.encode()).decode()}
        pid = self._agent("exec", path=argv[0], arg=argv[1:], **options)["pid"]

        def ending():
            status = self._agent("exec-status", pid=pid)
            return status["exited"] and status

        status = wait_for(f"`{command}` on {self.name}", ending, COMMAND_S, every_s=0.25)
        out, err = (base64.b64decode(status.get(f"{name}-data", "")).decode() for name in ("out", "err"))
        return subprocess.CompletedProcess(command, status.get("exitcode", -1), out, err)

    def run(self, command, user="root", text=""):
        done = self.attempt(command, user, text)
        assert done.returncode == 0, f"{self.name}: {command}\n{done.stdout}{done.stderr}"
        return done.stdout
