"""How to reach a cluster, and the refusal to do so in plain text beyond this machine."""

from __future__ import annotations

import ipaddress
import math
import ssl
from dataclasses import dataclass
from numbers import Real
from typing import Any
from urllib.parse import urlsplit

from dmc_dask.errors import DmcError

_ENCRYPTED = ("tls://", "wss://", "gateway://")  # Dask Gateway's proxy takes only TLS.


@dataclass(frozen=True)
class Access:
    """The commands' cluster options. Dask's configuration supplies what is left unset.

    scheduler: its address; None for an embedded cluster.
    insecure: allow plain text beyond loopback.
    timeout: see `Watch`.
    """

    scheduler: str | None = None
    tls_ca_file: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    insecure: bool = False
    timeout: float | None = None

    def __post_init__(self) -> None:
        check_timeout(self.timeout)

    def config(self) -> dict[str, Any]:
        """The options as Dask settings."""
        settings = {
            "dmc.insecure": self.insecure,
            "dmc.timeout": self.timeout,
            "distributed.comm.tls.ca-file": self.tls_ca_file,
        }
        for role in ("client", "worker"):
            settings[f"distributed.comm.tls.{role}.cert"] = self.tls_cert
            settings[f"distributed.comm.tls.{role}.key"] = self.tls_key
        return {name: value for name, value in settings.items() if value}


def secured(address: str, role: str) -> tuple[str, Any]:
    """A scheduler's full address, and the Security with which `role` may connect to it."""
    from distributed import Security

    given = Security().get_tls_config_for_role(role)
    has_certificate = bool(given["ca_file"] or given["cert"])
    if "://" not in address:
        address = f"{'tls' if has_certificate else 'tcp'}://{address}"
    host_and_port(address)
    if address.startswith("wss://") and not has_certificate:  # The system vouches for the server.
        return address, Security()
    if not address.startswith(_ENCRYPTED):
        if has_certificate or Security().require_encryption:
            raise DmcError(f"TLS is set up, but {address} would not use it. Write tls://.")
        refuse_plain_text(address)
        return address, Security()
    if not (given["ca_file"] and given["cert"]):
        raise DmcError(
            f"{address} needs --tls-ca-file, --tls-cert and --tls-key. `dmc certs` makes them."
        )
    security = Security(require_encryption=True)
    try:
        security.get_connection_args(role)
    except OSError as error:
        cause = "they are no matching PEM files" if isinstance(error, ssl.SSLError) else error
        raise DmcError(f"Check --tls-ca-file, --tls-cert and --tls-key: {cause}.") from None
    return address, security


def refuse_plain_text(address: str) -> None:
    from dask import config

    if address.startswith((*_ENCRYPTED, "inproc://")):
        return
    if (
        not _is_loopback(host_and_port(address)[0])
        and config.get("dmc.insecure", False) is not True
    ):
        raise DmcError(
            f"{address} is beyond this machine and does not use TLS, so anyone on the network "
            "could read the traffic and run code at the sites. Use tls:// (`dmc certs` makes the "
            "certificates), or accept that with --insecure or the Dask setting dmc.insecure."
        )


def check_timeout(timeout: Any) -> None:
    if timeout is not None and not (isinstance(timeout, Real) and 0 < float(timeout) < math.inf):
        raise DmcError(f"timeout must be a positive number of seconds; got {timeout!r}.")


def host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(address)
        if parts.hostname and parts.port is not None and "@" not in parts.netloc:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise DmcError("Write a Dask address as tls://HOST:PORT, or tcp://127.0.0.1:PORT.")


def _is_loopback(host: str) -> bool:
    """Other names are not looked up: what they resolve to can change."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
