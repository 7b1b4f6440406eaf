"""A node's copies of its last good config, so that a typo cannot leave its GPUs capped, or with no safe cap.

The one in its run folder is for the hooks, which know no other folder. The one in its state folder outlives a reboot.
"""

import contextlib
import logging
import re
from pathlib import Path

from slurm_power.config.load import ConfigError, load_with_text, parse_config
from slurm_power.config.schema import Config, Paths
from slurm_power.config.text import read_config_text
from slurm_power.files import make_folder, write_atomically

log = logging.getLogger(__name__)

LAST_GOOD = "last-good.toml"
_FOLDER = re.compile(r"""(?m)^[ \t]*(?:paths\.)?(state|run)[ \t]*=[ \t]*["'](/[^"'\n\0]*)["']""")


def keep(folder: Path, text: str, *, durable: bool = False) -> None:
    copy = folder / LAST_GOOD
    if not copy.exists() or copy.read_bytes() != text.encode():
        write_atomically(make_folder(folder) / LAST_GOOD, text.encode(), durable=durable)


def load_for_hook(path: Path, run_dir: Path) -> Config:
    try:
        config, text = load_with_text(path)
    except ConfigError:
        if not (run_dir / LAST_GOOD).exists():
            raise
        return parse_config(read_config_text(run_dir / LAST_GOOD))
    with contextlib.suppress(OSError):
        keep(run_dir, text)
    return config


def load_at_boot(path: Path, node: str) -> Config:
    """For the agent's start and stop. A copy that is used is also put where the hooks look."""
    text = ""
    try:
        text = read_config_text(path)
        return load_with_text(path)[0]
    except ConfigError as error:
        paths = _paths_in(text)
        for copy in (folder / "node" / node / LAST_GOOD for folder in (paths.run, paths.state)):
            with contextlib.suppress(ConfigError):
                config = parse_config(kept := read_config_text(copy))
                log.error("%s\nUntil that is corrected, the caps are those of %s", error, copy)
                with contextlib.suppress(OSError):
                    keep(config.paths.run / "node" / node, kept)
                return config
        raise


def _paths_in(broken: str) -> Paths:
    """Line by line, since no TOML parser reads a broken file. No other table has these keys.

    Folders passed by the unit would not do: they go stale when [paths] changes, and a run by hand has no unit.
    """
    return Paths().model_copy(update={key: Path(folder) for key, folder in _FOLDER.findall(broken)})
