"""`slurm-power web`."""

import signal
from functools import partial
from pathlib import Path

import click

from slurm_power.cli.options import Parsed, config_option, given_config
from slurm_power.web.listen import Address, host_name, is_exposed, listening, parse_listen

DEFAULT_LISTEN = "127.0.0.1:6860"


@click.command()
@click.option(
    "--listen",
    "address",
    type=Parsed("address", parse_listen),
    default=DEFAULT_LISTEN,
    show_default=True,
    help="PORT, HOST:PORT, or the path of a Unix socket. Port 0 takes a free one.",
)
@click.option(
    "--allow-host",
    "hosts",
    type=Parsed("name", host_name),
    multiple=True,
    help="A name by which browsers may ask for it, besides localhost. Repeat it for several.",
)
@click.option("--socket-group", metavar="GROUP", help="Let this group, such as the proxy's, use the Unix socket.")
@click.option(
    "--show-private",
    is_flag=True,
    help="Show what PrivateData lets you see, and not only what it lets everyone see. Needs a Unix socket.",
)
@click.option("--title", help="The cluster's name on the page. Default: the recorder's host.")
@config_option
def web(
    address: Address | Path, hosts: tuple[str, ...], socket_group: str | None, show_private: bool, title: str | None
) -> None:
    """Serve a read-only page of problems, power, nodes and incidents."""
    # Here, so that `--help` stays quick.
    from slurm_power.config.load import load_contact
    from slurm_power.recorder.client import ask_for_page
    from slurm_power.service.daemon import start_logging
    from slurm_power.text import printable
    from slurm_power.web.app import serve
    from slurm_power.web.page_data import PageData

    if isinstance(address, Address) and show_private:
        raise click.UsageError("every user of this host can reach a port, so --show-private needs --listen PATH")
    if isinstance(address, Address) and socket_group is not None:
        raise click.UsageError("--socket-group is for a Unix socket; add --listen PATH")
    config = load_contact(given_config())
    ask = partial(ask_for_page, config, as_anyone=not show_private)
    data = PageData(ask, printable(title or config.controller.hosts[0], 80), shows_private=show_private)
    start_logging()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with listening(address, socket_group) as listener:
        if isinstance(address, Address):
            hosts = (*hosts, address.host)
            click.echo(f"The page is at http://{address.host}:{listener.getsockname()[1]}/")
        else:
            click.echo(f"The page is on the socket {address}")
        if is_exposed(listener):
            click.echo("slurm-power: other hosts can read this page, with no password and no TLS", err=True)
        serve(listener, data, hosts)
