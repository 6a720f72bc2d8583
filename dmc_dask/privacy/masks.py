"""Secure sums of vectors: fixed point modulo 2^64, under pairwise masks.

Two neighbouring sites agree on a secret by X25519, and expand it by HKDF and ChaCha20 into a mask
that one adds and the other subtracts (Bonawitz et al. 2017). With many sites, each has a
logarithmic number of neighbours on a ring (Bell et al. 2020). The ring is connected, so the masks
cancel in the sum of all the answers and in no smaller one. Nothing here knows what is summed.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from dmc_dask.errors import DmcError

WORD = np.dtype("<u8")
# Values come in units of about one record. This keeps seven digits of one, and leaves room for
# 5 * 10^11 of them in a total.
_STEPS = 2.0**24
_SITES_KEPT = 10_000  # A process may host so many sites, each with up to 48 neighbours' secrets.


class Overflow(DmcError):
    """A value is too large for the sum of all sites' values to be told from its remainder."""


def to_fixed(values: np.ndarray, n_sites: int) -> np.ndarray:
    """Words whose sum is exact in any order. If every site passes this check, none wraps."""
    steps = np.rint(values * _STEPS)
    if not np.abs(steps).max(initial=0) < 2.0**63 / n_sites:  # NaN fails it too
        raise Overflow("A value is too large for a secure sum, or is not a number.")
    return steps.astype(np.int64).view(np.uint64)


def from_fixed(words: np.ndarray) -> np.ndarray:
    return words.view(np.int64) / _STEPS


def add(parts: Iterable[np.ndarray]) -> np.ndarray:
    """The sum modulo 2^64, with one part in hand at a time."""
    rest = iter(parts)
    total = next(rest).copy()
    for part in rest:
        total += part
    return total


@lru_cache(maxsize=_SITES_KEPT)
def public_key(secret: bytes) -> bytes:
    """Of a site's secret key, which is any 32 random bytes."""
    return X25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw()


def neighbours(place: int, n_sites: int) -> set[int]:
    """The places on the ring with which one shares masks: all of them, up to 27 sites.

    It takes a run of `reach` colluding sites on both sides of a group to isolate its sum. If half
    of the sites collude, and the order is random, the chance of that is below 2^-16.
    """
    reach = (n_sites - 1).bit_length() + 8
    return {(place + step) % n_sites for step in range(-reach, reach + 1)} - {place}


def masked(
    words: np.ndarray,
    secret: bytes,
    place: int,
    keys: Sequence[bytes],
    context: bytes,
    with_all: bool = False,
) -> np.ndarray:
    """One site's words under its masks.

    keys: all sites' public keys, in the order of the ring.
    context: the hash of the whole request. Masks cancel only if all sites were asked the same, and
        a site must never answer one context with two different contents.
    with_all: pair with every other site, so that the order of the ring need not be trusted.
    """
    words = words.copy()
    for other in set(range(len(keys))) - {place} if with_all else neighbours(place, len(keys)):
        first, second = sorted((place, other))
        info = b"dmc mask" + context + keys[first] + keys[second]
        mask = keystream(derived(agreed(secret, keys[other]), info), len(words))
        (np.add if place == first else np.subtract)(words, mask, out=words)
    return words


@lru_cache(maxsize=48 * _SITES_KEPT)
def agreed(secret: bytes, key: bytes) -> bytes:
    """The X25519 secret of our secret key and another site's public key."""
    theirs = X25519PublicKey.from_public_bytes(key)
    try:
        return X25519PrivateKey.from_private_bytes(secret).exchange(theirs)
    except ValueError:
        raise DmcError("A site's public key is one that would give a known secret.") from None


def derived(secret: bytes, info: bytes) -> bytes:
    return HKDF(SHA256(), length=32, salt=None, info=info).derive(secret)


def keystream(key: bytes, n_words: int) -> np.ndarray:
    """Each key is used once, so the nonce can be fixed."""
    cipher = Cipher(ChaCha20(key, bytes(16)), mode=None)
    return np.frombuffer(cipher.encryptor().update(bytes(n_words * WORD.itemsize)), WORD)
