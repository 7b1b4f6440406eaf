"""Finds the lines in Slurm's own files that lead to ours: those that are there, and those that the admin must add.

We never edit Slurm's files. Every line that we ask for is harmless once our files are gone.
"""

import contextlib
import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from slurm_power.config.schema import Config
from slurm_power.setup.files import PlannedFile, render_template
from slurm_power.setup.hooks import FILTER, HOOKS, PLUGIN
from slurm_power.setup.layout import InstallLayout, Role
from slurm_power.setup.site import Site

_MAX_SCRIPT_BYTES = 2**20
_MAX_INCLUDE_DEPTH = 8
_NEEDED_FLAGS = (  # with doctor's check, and what happens without each
    ("prolog-flags", "PrologFlags", "Alloc", "a job's other nodes run the prolog late or never"),
    ("filter", "JobSubmitPlugins", "lua", "bad requests are not refused"),
)
_INCLUDE = re.compile(r"(?i)include\s+(\S+)")
_HOOK_SETTING = re.compile(r'(?i)\b(?:Prolog|Epilog)\s*=\s*"?([^\s"]+)')


@dataclass(frozen=True)
class SourceLine:
    path: Path
    number: int
    text: str
    is_indented: bool = False

    def __str__(self) -> str:
        return f"{self.path}:{self.number}"


@dataclass(frozen=True)
class MissingLine:
    """A line that the admin must add to `file`. `check` is the name under which `doctor` reports it."""

    check: str
    consequence: str
    file: str
    line: str


def uncommented_lines(path: Path, depth: int = 0) -> Iterator[SourceLine]:
    """A config file's or script's lines without their comments, and those of the files that it includes."""
    try:
        with path.open("rb") as file:
            text = file.read(_MAX_SCRIPT_BYTES).decode(errors="replace")
    except OSError:
        return
    if path.suffix == ".lua":
        text = re.sub(r"(?s)--\[(=*)\[.*?\]\1\]", lambda comment: "\n" * comment[0].count("\n"), text)
    for number, raw in enumerate(text.splitlines(), start=1):
        line = re.split(r"--" if path.suffix == ".lua" else r"(?:^|\s)#", raw)[0].strip()
        if line:
            yield SourceLine(path, number, line, is_indented=raw[:1].isspace())
        if path.suffix == ".conf" and depth < _MAX_INCLUDE_DEPTH and (match := _INCLUDE.fullmatch(line)):
            for included in sorted(glob.glob(str(path.parent / match[1].replace("%c", "*")))):  # the cluster
                yield from uncommented_lines(Path(included), depth + 1)


def configured_scripts(site: Site, key: str) -> list[Path]:
    """The scripts that a setting such as Prolog runs here. Relative paths start from slurm.conf's folder."""
    patterns = (str(Path(site.conf).parent / pattern) for pattern in site.settings.get(key, ()))
    return [Path(path) for pattern in patterns for path in sorted(glob.glob(pattern))]


def with_called_scripts(paths: Iterable[Path]) -> list[Path]:
    """These scripts, and the scripts and `.d` folders that they name. Only one level is followed."""
    found = list(paths)
    lines = [line.text for path in found for line in uncommented_lines(path)]
    patterns = {word for line in lines for word in re.findall(r"(?<![\w$}])/[\w/.*+-]+", line) if word.count("/") > 2}
    for pattern in sorted(patterns):
        for path in map(Path, sorted(glob.glob(pattern))):
            if path.suffix == ".d" and os.access(path, os.R_OK) and path.is_dir():
                found += filter(_is_script, sorted(path.iterdir()))
            elif _is_script(path):
                found.append(path)
    return list(dict.fromkeys(found))


def _is_script(path: Path) -> bool:
    with contextlib.suppress(OSError):
        if path.is_file() and not path.is_relative_to("/proc") and not path.is_relative_to("/sys"):
            with path.open("rb") as file:
                return file.read(2) == b"#!"
    return False


def _reachable_lines(path: Path) -> Iterator[SourceLine]:
    """The lines before the script's own end. An indented `exit` or `return` is taken to be conditional."""
    end = r"return\b" if path.suffix == ".lua" else r"(exit\b|exec [^\d<>&])"
    for line in uncommented_lines(path):
        yield line
        if not line.is_indented and re.match(end, line.text):
            return


def plugin_line(site: Site) -> SourceLine | None:
    """The line of plugstack.conf that loads our plugin, if there is one."""
    if site.is_configless:  # Slurm reads the controller's plugstack.conf, and not one that a package has left here.
        return None
    return next((line for line in uncommented_lines(site.plugstack) if re.search(rf"\s\S*{PLUGIN}\b", line.text)), None)


def hook_call(lib: Path, kind: str) -> str:
    return f"{lib / kind} || true"


def filter_call(lib: Path) -> str:
    return f'pcall(dofile, "{lib / FILTER}")'


def job_submit_script(lib: Path) -> bytes:
    return render_template("etc/job_submit.lua.in", line=filter_call(lib))


def _generated_script(layout: InstallLayout, kind: str) -> Path:
    return layout.config.parent / f"power-{kind}.sh"


def _hook_folder(site: Site, kind: str) -> Path | None:
    """The folder in a setting such as `Prolog=/etc/slurm/prolog.d/*`."""
    patterns = site.settings.get(kind.title(), ())
    return next((Path(p).parent for p in patterns if re.fullmatch(r"/[^*?\[]+/\*(\.sh)?", p)), None)


def site_scripts(site: Site, layout: InstallLayout, roles: Collection[Role]) -> Iterator[PlannedFile]:
    """The scripts that we make for Slurm to run, where the site has none to add our line to."""
    # On the controller too, since many sites copy Slurm's folder from there to the nodes.
    if "node" in roles or "controller" in roles:
        for kind in HOOKS:
            content = render_template("etc/site-hook.sh.in", line=hook_call(layout.lib, kind))
            script, configured = _generated_script(layout, kind), site.settings.get(kind.title())
            if configured is None or str(script) in configured:
                yield PlannedFile(script, content, 0o755, keep_existing=True)
            elif "node" in roles and (folder := _hook_folder(site, kind)):
                # Slurm runs a folder in reverse order, so this comes after hooks that may set limits of their own.
                yield PlannedFile(folder / "00-slurm-power.sh", content, 0o755, keep_existing=True)
    if "controller" in roles:
        yield PlannedFile(site.job_submit, job_submit_script(layout.lib), keep_existing=True)


def _missing_hook_line(site: Site, layout: InstallLayout, kind: str, roles: Collection[Role]) -> MissingLine | None:
    key, launcher, call = kind.title(), layout.lib / kind, hook_call(layout.lib, kind)
    generated = _generated_script(layout, kind)
    effect = "no job is capped" if kind == "prolog" else "GPUs stay capped after their jobs"
    if key not in site.settings:
        return MissingLine("hooks", f"Slurm has no {key}, so {effect}", "slurm.conf", f"{key}={generated}")
    scripts, setting = configured_scripts(site, key), f"{key}={site.setting(key)}"
    lines = (line for path in with_called_scripts(scripts) for line in _reachable_lines(path))
    if launcher in scripts or any(str(launcher) in line.text for line in lines):
        return None
    is_generated = _hook_folder(site, kind) or str(generated) in site.settings[key]
    if "node" not in roles and (is_generated or not scripts):
        return None  # Only the nodes can tell.
    if not scripts:
        consequence = f"{setting} matches no file here, so Slurm will drain this node"
        return MissingLine("hooks", consequence, f"{site.setting(key)}, a new script", call)
    # On Slurm 22.05, a script that exits before our line looks like one that slurmd has skipped, and is run again.
    file = f"{scripts[-1]} on the nodes, above every line that can exit"
    return MissingLine("hooks", f"{setting} does not call ours, so {effect}", file, call)


def _missing_filter_line(site: Site, lib: Path) -> MissingLine | None:
    lines = list(uncommented_lines(site.job_submit))
    calls = [line.number for line in _reachable_lines(site.job_submit) if str(lib / FILTER) in line.text]
    hook = "slurm_job_(submit|modify)"
    defined = [line.number for line in lines if re.search(rf"function\s+{hook}|{hook}\s*=", line.text)]
    if calls and calls[-1] > max(defined, default=0):
        return None
    if calls:
        mistake = "loads our filter before both of its functions are defined"
    elif any(str(lib / FILTER) in line.text for line in lines):
        mistake = "has our line after its `return`, which is a syntax error"
    else:
        mistake = "does not load our filter"
    consequence = f"{site.job_submit} {mistake}, so bad requests are not refused"
    file = f"{site.job_submit}, at its end (before a last `return`)"
    return MissingLine("filter", consequence, file, filter_call(lib))


def missing_lines(site: Site, config: Config, layout: InstallLayout, roles: Collection[Role]) -> list[MissingLine]:
    found = [_missing_hook_line(site, layout, kind, roles) for kind in HOOKS]
    for check, key, flag, effect in _NEEDED_FLAGS:
        if not site.has_flag(key, flag.lower()):
            line = f"{key}={','.join(filter(None, (site.setting(key), flag)))}"
            found.append(MissingLine(check, f"{key} lacks {flag}, so {effect}", "slurm.conf", line))
    if not site.is_on("JobFileAppend") and config.ever_acts("watchdog"):
        found.append(MissingLine("requeue", "a requeue truncates the job's output", "slurm.conf", "JobFileAppend=1"))
    if not (plugin_line(site) or site.is_configless):
        line = f"optional {layout.lib / PLUGIN} run_dir={config.paths.run}"
        consequence = f"{site.plugstack} does not load the plugin, so --gpu-power is unknown"
        found.append(MissingLine("plugin", consequence, "plugstack.conf", line))
    if "controller" in roles:
        found.append(_missing_filter_line(site, layout.lib))
    return list(filter(None, found))


def references_to(conf: Path, site: Site | None, ours: Collection[Path]) -> list[str]:
    """Describe each place where Slurm still leads to one of `ours`. `site` is None while slurmctld is down."""
    names, real_paths = {path.name for path in ours}, set(map(os.path.realpath, ours))

    def is_ours(path: Path) -> bool:
        return path.name in names and os.path.realpath(path) in real_paths

    lines = uncommented_lines(conf)
    hooks = [(f"{line}: {line.text}", pattern) for line in lines for pattern in _HOOK_SETTING.findall(line.text)]
    files = [conf, conf.with_name("plugstack.conf"), conf.with_name("job_submit.lua")]
    found = []
    if site:
        files.append(site.plugstack)
        running = ((key, pattern) for key in map(str.title, HOOKS) for pattern in site.settings.get(key, ()))
        hooks += [(f"the running slurmctld has {key}={pattern}", pattern) for key, pattern in running]
        if is_ours(site.job_submit) and site.has_flag("JobSubmitPlugins", "lua"):
            found.append(f"the running slurmctld has JobSubmitPlugins={site.setting('JobSubmitPlugins')}")
    for where, pattern in hooks:  # Slurm drains a node where a hook's pattern matches no file.
        matched = [Path(path) for path in sorted(glob.glob(str(conf.parent / pattern)))]
        if all(map(is_ours, matched or [conf.parent / pattern])):
            found.append(where)
        files += with_called_scripts(path for path in matched if not is_ours(path))
    for line in (line for file in dict.fromkeys(files) if not is_ours(file) for line in uncommented_lines(file)):
        needs_lua = re.search(r"(?i)JobSubmitPlugins\s*=.*lua", line.text)
        paths = map(Path, re.findall(r"/[^\s\"',)]+", line.text))
        if any(map(is_ours, paths)) or (needs_lua and is_ours(conf.with_name("job_submit.lua"))):
            found.append(f"{line}: {line.text}")
    return list(dict.fromkeys(found))
