"""Certificates for mutual TLS, under a new authority that signs nothing else."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from dmc_dask.errors import DmcError
from dmc_dask.io.atomic import holds, is_url, staged
from dmc_dask.privacy.release import check_site_name

ROLES = ("scheduler", "coordinator", "compute")
AUTHORITY = "authority"
_PEM = serialization.Encoding.PEM
_Signer = tuple[x509.Certificate, ec.EllipticCurvePrivateKey]


def write_certificates(folder: str, sites: Sequence[str], days: int) -> list[str]:
    """Give each role and site that lacks one a folder with ca.pem, cert.pem and key.pem.

    A folder made here earlier keeps its authority, so that a site can join later.
    """
    if is_url(folder):
        raise DmcError("Private keys are written only to a local folder.")
    root = Path(folder)
    for site in map(check_site_name, sites):
        if site.casefold() in (*ROLES, AUTHORITY):
            raise DmcError(f"{site!r} names a role in the cluster. Give the site another name.")
    if not (root / AUTHORITY).exists():
        if holds(root):
            raise DmcError(f"{root} holds other files. Name a new folder.")
        with staged(root) as draft:
            draft.mkdir(mode=0o700)
            _write(draft / AUTHORITY, _issue("dmc authority", days, None))
    try:
        authority = x509.load_pem_x509_certificate((root / AUTHORITY / "cert.pem").read_bytes())
        key = serialization.load_pem_private_key((root / AUTHORITY / "key.pem").read_bytes(), None)
    except (OSError, ValueError, TypeError):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise DmcError(f"{root / AUTHORITY} holds no authority of `dmc certs`. Name a new folder.")
    if authority.not_valid_after_utc < datetime.now(UTC):
        raise DmcError(f"The authority in {folder} has expired. Name a new folder.")
    names = [name for name in dict.fromkeys([*ROLES, *sites]) if not (root / name).exists()]
    for name in names:
        with staged(root / name) as draft:
            _write(draft, _issue(name, days, (authority, key)))
            (draft / "ca.pem").write_bytes(authority.public_bytes(_PEM))
    return names


def _issue(name: str, days: int, authority: _Signer | None) -> _Signer:
    """Without an authority, the certificate of a new one."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    short = name.encode()[:64].decode(errors="ignore")  # the limit of X.509
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, short)])
    issuer, signer = (authority[0].subject, authority[1]) if authority else (subject, key)
    builder = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))  # clocks differ
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.BasicConstraints(not authority, None if authority else 0), True)
    )
    if authority:  # workers both listen and connect
        uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        builder = builder.add_extension(x509.ExtendedKeyUsage(uses), False)
    return builder.sign(signer, hashes.SHA256()), key


def _write(folder: Path, issued: _Signer) -> None:
    certificate, key = issued
    folder.mkdir(mode=0o700)
    (folder / "cert.pem").write_bytes(certificate.public_bytes(_PEM))
    (folder / "key.pem").touch(mode=0o600)
    (folder / "key.pem").write_bytes(
        key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
