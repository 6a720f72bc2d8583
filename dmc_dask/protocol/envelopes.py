"""Messages as they lie in a mailbox: signed by their sender, and readable by their recipient alone.

An envelope is a header line of JSON, the encrypted message, and an Ed25519 signature of both. The
header holds the whole `Address` and a fresh X25519 key. That key and the recipient's give, through
HKDF over the header, the key for ChaCha20-Poly1305. So neither the signature nor the message is
valid under any other study, site, direction or name.
"""

from __future__ import annotations

import hashlib
import json
import re
from typing import Any, Literal, NamedTuple

from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from dmc_dask.errors import DmcError
from dmc_dask.protocol import files
from dmc_dask.protocol.keys import Key, PublicKey, derive
from dmc_dask.protocol.messages import RUN_PATTERN, Request

VERSION = 1
_MAX_HEADER = 2048
_TAG, _SIGNATURE = 16, 64
_NONCE = bytes(12)  # Each key encrypts one message.
MAX_BYTES = files.MAX_BYTES + _MAX_HEADER + _TAG + _SIGNATURE
NAME = re.compile(rf"{RUN_PATTERN}\.[a-z-]{{1,20}}\.[0-9a-f]{{32}}\.[0-9]{{1,9}}\.dmc")

Box = Literal["requests", "answers"]


class Address(NamedTuple):
    """study: its fingerprint. name: of the file, which a request and its answer share."""

    study: str
    box: Box
    site: str
    name: str

    @property
    def path(self) -> str:
        return f"{self.box}/{self.site}/{self.name}"


class Rejected(DmcError):
    """An envelope that is not to be opened. The message begins with a word for the fault."""


def envelope_name(request: Request, attempt: int) -> str:
    """It binds an answer to its run and request. attempt: how often it was asked before."""
    return f"{request.run}.{request.kind}.{request.digest[:32]}.{attempt}.dmc"


def seal(text: str, address: Address, sender: Key, recipient: PublicKey) -> bytes:
    content, fresh = text.encode(), X25519PrivateKey.generate()
    if len(content) > files.MAX_BYTES:
        raise DmcError(f"The message is larger than the limit of {files.MAX_BYTES >> 20} MiB.")
    fields = {"format": "dmc-envelope", "version": VERSION, **address._asdict()}
    fields |= {"bytes": len(content), "key": fresh.public_key().public_bytes_raw().hex()}
    header = json.dumps(fields).encode() + b"\n"
    body = header + _cipher(fresh, recipient.agreement, header).encrypt(_NONCE, content, header)
    return body + sender.signing.sign(_signed(body))


def unseal(envelope: bytes, address: Address, recipient: Key, sender: PublicKey) -> str:
    """The message, if the sender sealed it for just this address. Nothing unsigned is decrypted."""
    if len(envelope) > MAX_BYTES:
        raise Rejected(f"oversized: it is larger than {files.MAX_BYTES >> 20} MiB")
    header = envelope[: envelope.find(b"\n", 0, _MAX_HEADER) + 1]
    if not header and len(envelope) < _MAX_HEADER and b'{"format"'.startswith(envelope[:9]):
        raise Rejected("half-written: it ends within its first line")
    fields = _fields(header)
    if len(envelope) < len(header) + fields["bytes"] + _TAG + _SIGNATURE:
        raise Rejected("half-written: it is shorter than its first line says")
    if fields["study"] != address.study:
        raise Rejected(
            f"from another study, or another version of this one: its fingerprint is not "
            f"{address.study}"
        )
    body, signature = envelope[:-_SIGNATURE], envelope[-_SIGNATURE:]
    if Address(*map(fields.get, Address._fields)) != address:  # type: ignore[arg-type]
        raise Rejected("replayed or misplaced: it names another site, run or request")
    try:
        Ed25519PublicKey.from_public_bytes(sender.signing).verify(signature, _signed(body))
    except InvalidSignature:
        raise Rejected("altered or forged: its signature is not the sender's") from None
    try:
        cipher = _cipher(recipient.agreement, bytes.fromhex(fields["key"]), header)
        return cipher.decrypt(_NONCE, body[len(header) :], header).decode()
    except (InvalidTag, ValueError):
        raise Rejected("unreadable: it was not sealed for this key") from None


def _fields(header: bytes) -> dict[str, Any]:
    try:
        fields = files.parse(header)
    except DmcError:
        fields = None
    if not isinstance(fields, dict) or fields.get("format") != "dmc-envelope":
        raise Rejected("altered, or no envelope: its first line cannot be read")
    if fields.get("version") != VERSION:
        raise Rejected("altered, or of another version: use the same dmc-dask on both sides")
    kinds = {"study": str, "bytes": int, "key": str}
    if not all(isinstance(fields.get(name), kind) for name, kind in kinds.items()):
        raise Rejected("altered: its first line is incomplete")
    return fields


def _cipher(own: X25519PrivateKey, other: bytes, header: bytes) -> ChaCha20Poly1305:
    try:
        shared = own.exchange(X25519PublicKey.from_public_bytes(other))
    except ValueError:
        raise DmcError("A public key is not one that `dmc key` makes.") from None
    return ChaCha20Poly1305(derive(shared, b"dmc envelope" + hashlib.sha256(header).digest()))


def _signed(body: bytes) -> bytes:
    return b"dmc envelope" + hashlib.sha512(body).digest()
