"""A party's key. One secret gives an Ed25519 pair to sign, and an X25519 pair to agree on keys."""

from __future__ import annotations

import base64
import hashlib
import re
import secrets
from dataclasses import dataclass
from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from dmc_dask.errors import DmcError

_PREFIX = "dmc1"


class PublicKey(NamedTuple):
    """The raw 32 bytes of each public key. Its text ends in a checksum, to catch miscopying."""

    signing: bytes
    agreement: bytes

    def __str__(self) -> str:
        both = self.signing + self.agreement
        return _PREFIX + base64.b32encode(both + hashlib.sha256(both).digest()[:6]).decode().lower()

    @classmethod
    def parse(cls, text: str) -> PublicKey:
        if re.fullmatch(_PREFIX + "[a-z2-7]{112}", text := text.strip()):
            raw = base64.b32decode(text.removeprefix(_PREFIX), casefold=True)
            if str(key := cls(raw[:32], raw[32:64])) == text:
                return key
        raise DmcError("it is no public key, or was miscopied. Use the line that `dmc key` prints")


@dataclass(frozen=True, repr=False)
class Key:
    secret: bytes

    @classmethod
    def generate(cls) -> Key:
        return cls(secrets.token_bytes(32))

    @property
    def signing(self) -> Ed25519PrivateKey:
        return Ed25519PrivateKey.from_private_bytes(derive(self.secret, b"dmc signing key"))

    @property
    def agreement(self) -> X25519PrivateKey:
        return X25519PrivateKey.from_private_bytes(derive(self.secret, b"dmc agreement key"))

    @property
    def public(self) -> PublicKey:
        pairs = (self.signing, self.agreement)
        return PublicKey(*(pair.public_key().public_bytes_raw() for pair in pairs))


def derive(secret: bytes, purpose: bytes) -> bytes:
    return HKDF(SHA256(), 32, salt=None, info=purpose).derive(secret)
