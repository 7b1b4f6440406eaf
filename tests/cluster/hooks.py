"""Changes to a lab's prolog and epilog that last for one block."""

from contextlib import contextmanager


@contextmanager
def hook_beginning_with(site, kind, line):
    hook = site.lab.etc / "slurm-power" / kind
    real = hook.read_text()
    hook.write_text(real.replace("\n", f"\n{line}\n", 1))
    try:
        yield
    finally:
        hook.write_text(real)


def no_hook(site, kind):
    return hook_beginning_with(site, kind, "exit 0")


def logging_hook(site, kind, log):
    return hook_beginning_with(site, kind, f"echo {kind} $SLURM_JOB_ID >> {log}")
