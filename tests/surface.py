"""The public surface, a line for each name. Run as a program, it adds the new ones to surface.txt."""

import ast
import inspect
from pathlib import Path

import click

from slurm_power.cli.main import cli
from slurm_power.cli.manuals import tables
from slurm_power.history.alerts import RULES
from slurm_power.job import api, checkpoint, smoother

LIST = Path(__file__).with_name("surface.txt")


def _commands(command, path):
    context = click.Context(command)
    yield path
    for option in (param for param in command.params if isinstance(param, click.Option)):
        yield from (f"{path} {flag}" for flag in (*option.opts, *option.secondary_opts))
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from _commands(command.get_command(context, name), f"{path} {name}")


def _python(thing, path):
    yield path
    if inspect.isfunction(thing):
        yield from (f"{path}({name})" for name in inspect.signature(thing).parameters if name != "self")
    for name, member in vars(thing).items() if inspect.isclass(thing) else ():
        if name == "__init__" or name[0] != "_":
            yield from _python(member, f"{path}.{name}")


def _pytorch():
    """From its source, since PyTorch may not be installed."""
    tree = ast.parse(Path(checkpoint.__file__).with_name("pytorch.py").read_text())
    (found,) = (node for node in tree.body if getattr(node, "name", "") == "TorchCheckpointer")
    for method in (node for node in found.body if isinstance(node, ast.FunctionDef)):
        if method.name == "__init__" or method.name[0] != "_":
            yield (path := f"{checkpoint.__name__}.pytorch.{found.name}.{method.name}")
            yield from (f"{path}({arg.arg})" for arg in (*method.args.args[1:], *method.args.kwonlyargs))


def surface():
    modules = (api, checkpoint, smoother)
    return {
        *_commands(cli, "slurm-power"),
        *(f"config {table.heading.replace('`', '')} {key}" for table in tables() for key, _, _ in table.rows),
        *(f"event {kind}" for kind in RULES),
        *(line for m in modules for name in m.__all__ for line in _python(getattr(m, name), f"{m.__name__}.{name}")),
        *_pytorch(),
    }


def listed():
    return set(LIST.read_text().splitlines())


if __name__ == "__main__":
    LIST.write_text("".join(f"{line}\n" for line in sorted(listed() | surface())))
