"""The man pages and completion scripts, read by the real programs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest

from slurm_power.cli.manuals import manual_files, tables
from slurm_power.setup.files import write_files
from tests.cli.test_conventions import walk

BASH = """source "$0/bash-completion/completions/slurm-power"
COMP_WORDS=(slurm-power ${1//=/ = }); [[ $1 == *' ' ]] && COMP_WORDS+=('')
COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _slurm_power_completion slurm-power; printf '%s\\n' "${COMPREPLY[@]}"
"""
FISH = 'set fish_complete_path $argv[1]/fish/vendor_completions.d; complete -C "slurm-power $argv[2]" | cut -f1'
# zsh completes only at a terminal, so this types the line, a Tab and Enter at one, for a command that prints its words.
ZSH = r"""zmodload zsh/zpty; zpty shell zsh -f -i
zpty -w shell "fpath=($0/zsh/site-functions \$fpath); autoload compinit; compinit -u -d $0/zcompdump"
zpty -w shell 'slurm-power() { print "<<"$@[-1]">>" }'
zpty -w shell "slurm-power $1"$'\t'
zpty -r shell out '*<<[^"]*>>*'; zpty -d shell; out=${out##*<<}; print -- ${out%%>>*}
"""


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


@pytest.fixture(scope="module")
def share(tmp_path_factory):
    folder = tmp_path_factory.mktemp("share")
    write_files(manual_files(folder))
    (folder / "slurm-power").symlink_to(Path(sys.executable).with_name("slurm-power"))
    for name, prints in (("sinfo", "gpu01 gpu01 other"), ("squeue", "4711")):
        (folder / name).write_text(f"#!/bin/sh\nprintf '%s\\n' {prints}\n")
        (folder / name).chmod(0o755)
    return folder


def output(share, *argv):
    environment = {"PATH": f"{share}:{os.environ['PATH']}", "HOME": share, "MANWIDTH": "100", "LC_ALL": "C.UTF-8"}
    done = subprocess.run(argv, capture_output=True, text=True, env=environment, cwd=share, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize(
    "shell",
    [
        pytest.param((name, code), marks=needs(name), id=name)
        for name, code in (("bash", BASH), ("zsh", ZSH), ("fish", FISH))
    ],
)
def test_a_shell_completes(share, shell):
    wanted = {
        "curt": "curtail",
        "--config a.toml report en": "energy",
        "report energy --st": "--starttime",
        "lab up --mode ob": "observe",
        "lab up --mode=ob": "observe",
        "pause wat": "watchdog",
        "events -w gp": "gpu01",
        "release gp": "gpu01",
        "job 47": "4711",
    }
    name, code = shell
    if name != "bash":  # bash completes only what follows the `=`, and leaves files to readline.
        wanted |= {"lab up --mode=ob": "--mode=observe", "run -- ./sin": "./sinfo", "triage squ": "squeue"}
    argv = [name, "-c", code, "--"] if name == "fish" else [name, "-c", code]
    assert {line: output(share, *argv, share, line).strip() for line in wanted} == wanted


@needs("man")
def test_man_shows_every_command_option_and_key_with_no_warning(share):
    def man(*names):
        return output(share, "man", "--warnings=w", "--nh", "--nj", "-M", share / "man", *names)

    for path, command in walk():
        name = "-".join(["slurm-power", *path.split()])
        page = man(name)
        flags = [flag for option in command.params if isinstance(option, click.Option) for flag in option.opts]
        assert [flag for flag in flags if flag not in page] == [], name
        assert path == "" or f"{name}(1)" in man(name.removesuffix(f"-{path.split()[-1]}"))
    assert "xid79          the GPU falls off the bus\n" in man("slurm-power-lab-fault")
    page = man("5", "slurm-power.toml")
    assert [key for table in tables() for key, *_ in table.rows if f"\n       {key}" not in page] == []
    assert "keep_days = 400" in page
    assert "slurm-power lab up" in output(share, "sh", "-c", "slurm-power manual | man --warnings=w -l -")
