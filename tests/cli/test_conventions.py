"""Conventions that every command must follow, including those yet to be written."""

import ast
import os
import re
import subprocess
import sys
from datetime import date, datetime, timedelta
from pathlib import Path

import click
import pytest

import slurm_power
from slurm_power.cli.main import COMMANDS, cli

EVERYDAY = ("job", "run", "status", "top", "events", "node", "release", "pause", "curtail", "triage", "doctor")
OWN_NAME = {"agent --node", "doctor --node", "install --node", "reset --node"}  # A host has only one.


def walk(command=cli, path=()):
    yield " ".join(path), command
    if isinstance(command, click.Group):
        for name in command.list_commands(None):
            yield from walk(command.get_command(None, name), (*path, name))


def parameters_taking(type_names, flag_pattern):
    """Find parameters by type, and also by flag, so that one with the wrong type is not overlooked."""
    return {
        f"{path} {parameter.opts[-1]}": parameter
        for path, command in walk()
        for parameter in command.params
        if parameter.type.name in type_names
        or (re.search(flag_pattern, parameter.opts[-1]) and not re.match("integer|boolean", parameter.type.name))
    }


def read(parameter, text):
    return parameter.type.convert(text, parameter, None)


def test_nodes_are_a_hostlist_everywhere():
    found = parameters_taking(("nodes", "hostlist", "node"), r"^(--)?(nodes?|nodelist|exclude)$")
    assert len(found) > 10
    for name in found.keys() - OWN_NAME:
        assert read(found[name], "n[01-02],m1") == read(found[name], "n01,n02,m1"), name
        with pytest.raises(click.BadParameter, match="unmatched bracket"):
            read(found[name], "n[1-")


def test_durations_take_slurms_forms_everywhere():
    found = parameters_taking(("duration", "offset"), r"(for|every|after|interval|duration|-time|timeout)$")
    assert len(found) > 10
    for name, parameter in found.items():
        bare = () if parameter.type.name == "offset" else ("60", "0-1")  # Clocks differ by seconds, not minutes.
        assert {read(parameter, text) for text in ("60:00", "1:00:00", "0-1:00", "0-01:00:00", "1h", *bare)} == {
            3600
        }, name


def test_times_take_slurms_forms_everywhere():
    found = parameters_taking(("time",), r"(starttime|endtime|begin|since|until)$")
    day = date.today() + timedelta(days=2)
    noon = datetime(day.year, day.month, day.day, 12).timestamp()
    assert len(found) > 5
    for name, parameter in found.items():
        assert {read(parameter, f"{day:{form}}") for form in ("%Y-%m-%dT12:00", "%m/%d/%y-12:00:00")} == {noon}, name
        assert read(parameter, "now+2hours") - read(parameter, "now") == pytest.approx(7200, abs=60), name
        assert read(parameter, "tomorrow") < noon, name


def test_no_command_can_send_colour_down_a_pipe():
    """click.echo strips styles unless it has a terminal, so it is enough that nothing gets round it."""
    package, styled = Path(slurm_power.__file__).parent, 0
    for path in package.glob("cli/**/*.py"):
        source = path.read_text()
        styled += "click.style(" in source
        if "isatty()" not in source:
            assert not re.search(r"\\x1b|\\033|color=True|force_terminal", source), path
            calls = {ast.unparse(node.func) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)}
            assert not ("click.style" in calls and calls & {"print", "sys.stdout.write"}), path
    assert styled


def test_each_command_has_its_summary_from_the_table_and_a_help_text_of_its_own():
    for name, (_, summary) in COMMANDS.items():
        command = cli.get_command(None, name)
        assert (command.short_help, bool(command.help)) == (summary, True), name


def test_completing_a_commands_name_imports_no_command():
    code = """
import sys, click
from slurm_power.cli.main import COMMANDS, cli
print(len(cli.shell_complete(click.Context(cli), "")) == len(COMMANDS))
print([module for module, _ in COMMANDS.values() if f"slurm_power.cli.{module}" in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True\n[]\n"


def test_help_imports_nothing_heavy():
    names = [name for name in EVERYDAY if name in COMMANDS]
    code = f"""
import sys
from slurm_power.cli.main import cli
for name in [], *([name] for name in {names}):
    cli.main([*name, "--help"], standalone_mode=False)
    heavy = {{"pydantic", "numpy", "zmq", "requests", "aiohttp", "httpx", "rich"}} & set(sys.modules)
    assert not heavy, (name, heavy)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr, done.stdout.count("Usage:")) == (0, "", len(names) + 1)


@pytest.mark.parametrize(
    ("is_terminal", "variable", "has_colour"),
    [(True, "NONE", True), (True, "NO_COLOR", False), (False, "FORCE_COLOR", False)],
)
def test_only_a_terminal_that_wants_it_gets_colour(tmp_path, is_terminal, variable, has_colour):
    ours, theirs = os.openpty() if is_terminal else os.pipe()
    argv = [sys.executable, "-m", "slurm_power", "doctor", "--config", tmp_path / "none.toml"]
    subprocess.run(argv, stdout=theirs, env={variable: "1", "SLURM_CONF": os.environ["SLURM_CONF"]}, timeout=60)
    shown = os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    assert (b"fault" in shown, b"\x1b" in shown) == (True, has_colour)
