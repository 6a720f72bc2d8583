import hashlib
import json

import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from dmc_dask.protocol import envelopes
from dmc_dask.protocol.envelopes import Address, Rejected, seal, unseal
from dmc_dask.protocol.keys import Key
from tests.studies import mutations

HUB, NORTH, SOUTH = (Key(bytes([i]) * 32) for i in range(3))
ADDRESS = Address("ab-cd", "answers", "north", "one.dmc")
TEXT = '{"sum": 12345.678, "é": 1}'
SEALED = seal(TEXT, ADDRESS, NORTH, HUB.public)


def test_the_recipient_alone_can_read_it():
    assert unseal(SEALED, ADDRESS, HUB, NORTH.public) == TEXT
    assert b"12345" not in SEALED and seal(TEXT, ADDRESS, NORTH, HUB.public) != SEALED
    for other in NORTH, SOUTH:
        with pytest.raises(Rejected, match=r"^unreadable"):
            unseal(SEALED, ADDRESS, other, NORTH.public)


def test_it_opens_as_the_docs_describe():
    header = SEALED[: SEALED.index(b"\n") + 1]
    NORTH.signing.public_key().verify(
        SEALED[-64:], b"dmc envelope" + hashlib.sha512(SEALED[:-64]).digest()
    )
    fresh = X25519PublicKey.from_public_bytes(bytes.fromhex(json.loads(header)["key"]))
    info = b"dmc envelope" + hashlib.sha256(header).digest()
    key = HKDF(SHA256(), 32, None, info).derive(HUB.agreement.exchange(fresh))
    assert (
        ChaCha20Poly1305(key).decrypt(bytes(12), SEALED[len(header) : -64], header) == TEXT.encode()
    )


@pytest.mark.parametrize("field", Address._fields)
def test_it_is_bound_to_its_address(field):
    elsewhere = ADDRESS._replace(**{field: "other"})
    with pytest.raises(Rejected, match="^from another study" if field == "study" else "^replayed"):
        unseal(SEALED, elsewhere, HUB, NORTH.public)
    readdressed = SEALED.replace(f'"{getattr(ADDRESS, field)}"'.encode(), b'"other"')
    with pytest.raises(Rejected, match=r"^altered"):
        unseal(readdressed, elsewhere, HUB, NORTH.public)


def test_each_fault_has_its_name(monkeypatch):
    for length in range(len(SEALED)):
        with pytest.raises(Rejected, match=r"^half-written"):
            unseal(SEALED[:length], ADDRESS, HUB, NORTH.public)
    for made in SEALED + b"\n", seal(TEXT, ADDRESS, SOUTH, HUB.public):
        with pytest.raises(Rejected, match=r"^altered or forged"):
            unseal(made, ADDRESS, HUB, NORTH.public)
    monkeypatch.setattr(envelopes, "MAX_BYTES", len(SEALED) - 1)
    with pytest.raises(Rejected, match=r"^oversized"):
        unseal(SEALED, ADDRESS, HUB, NORTH.public)


@pytest.mark.parametrize("count", [2000, pytest.param(50_000, marks=pytest.mark.slow)])
def test_no_mangled_envelope_opens(count):
    flips = (SEALED[:i] + bytes([b ^ 1]) + SEALED[i + 1 :] for i, b in enumerate(SEALED))
    for made in [*flips, *mutations(SEALED, count, 0, [b"[" * 999, b"-", b"null", b"1e9"])]:
        with pytest.raises(Rejected):
            unseal(made, ADDRESS, HUB, NORTH.public)
