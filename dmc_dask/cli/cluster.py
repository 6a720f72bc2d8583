"""The cluster options, and `dmc certs`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from dmc_dask.cli import options as opt
from dmc_dask.cli.display import say

_TLS = {
    "tls_ca_file": (str, "FILE", "The certificate of the cluster's authority."),
    "tls_cert": (str, "FILE", "Our own certificate."),
    "tls_key": (str, "FILE", "Its private key."),
    "insecure": (bool, "", "Allow a connection beyond loopback without TLS."),
}
MinSites = Annotated[
    int | None,
    typer.Option(
        "--min-sites",
        metavar="N",
        min=1,
        help="Go on without sites that fail, as long as N remain.",
        rich_help_panel="Cluster",
    ),
]


def _access(**given: Any) -> Any:
    from dmc_dask.dataflow.access import Access

    return Access(**given)


with_cluster = opt.option_group(
    "access",
    "Cluster",
    {
        "scheduler": (str, "ADDR", "Use this Dask scheduler, not an embedded cluster."),
        "timeout": (
            float,
            "SECONDS",
            "How long to wait for a remote site. By default an hour for an answer, and 30 "
            "seconds for a sign of life.",
        ),
        **_TLS,
    },
    _access,
)
with_tls = opt.option_group(
    "access",
    "Cluster",
    {"timeout": (float, "SECONDS", "How long to wait for the scheduler: 60."), **_TLS},
    _access,
)


@contextmanager
def connected(access: Any, sites: Sequence[Any] = ()) -> Iterator[None]:
    """Run on the cluster that the options name, or on an embedded one, and link to it."""
    from dmc_dask.dataflow.cluster import connect, dashboard_link

    with connect(access, sites) as client:
        say(f"Dashboard: {dashboard_link(client)}", stderr=True)
        yield


def certs(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="New, or made by this command.")],
    site: Annotated[
        list[str] | None, typer.Option("--site", metavar="NAME,...", help="The sites.")
    ] = None,
    days: Annotated[
        int, typer.Option(min=1, max=36_500, metavar="N", help="How long they are valid.")
    ] = 365,
) -> None:
    """Make the certificates for a cluster with mutual TLS, or add sites to them."""
    from dmc_dask.io.certificates import AUTHORITY, write_certificates

    made = write_certificates(folder, opt.split_names(site), days)
    if not made:
        say(f"{folder} already has these certificates.")
        return
    say(f"{folder} has a new folder for each of: {', '.join(made)}.")
    say("Hand each to its owner alone: whoever has a key can run code on every worker.")
    say(f"Only this command needs {folder}/{AUTHORITY}. Keep it off the cluster.")
