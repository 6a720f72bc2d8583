"""The secure sum's arithmetic: its primitives, its masks and its bounds."""

from itertools import combinations

import numpy as np
import pytest
from scipy import stats
from scipy.sparse.csgraph import connected_components

from dmc_dask.errors import DmcError
from dmc_dask.privacy import masks


def parties(n):
    secrets = [np.random.default_rng(i).bytes(32) for i in range(n)]
    return secrets, [masks.public_key(secret) for secret in secrets]


def answers(values, contexts):
    secrets, keys = parties(len(values))
    return [
        masks.masked(masks.to_fixed(own, len(keys)), secrets[i], i, keys, contexts[i])
        for i, own in enumerate(values)
    ]


def looks_uniform(words):
    counts = np.bincount(words.view(np.uint8), minlength=256)
    top = stats.kstest(words / 2.0**64, "uniform").pvalue
    return min(stats.chisquare(counts).pvalue, top) > 1e-6


def test_x25519_gives_the_vectors_of_rfc_7748():
    alice = bytes.fromhex("77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a")
    bob = bytes.fromhex("de9edb7d7b7dc1b4d35b61c2ece435373f8343c85b78674dadfc7e146f882b4f")
    public = "8520f0098930a754748b7ddcb43ef75a0dbf3a0d26381af4eba4a98eaa9b4e6a"
    shared = "4a5d9d5ba4ce2de1728e3bf480350f25e07e21c947d19e3376f09b3c1e161742"
    assert (masks.public_key(alice).hex(), masks.agreed(alice, bob).hex()) == (public, shared)


def test_hkdf_gives_the_third_vector_of_rfc_5869():
    expected = "8da4e775a563c18f715f802a063c5a31b8a11f5c5ee1879ec3454e5f3c738d2d"
    assert masks.derived(b"\x0b" * 22, b"").hex() == expected


def test_chacha20_gives_the_first_two_blocks_of_rfc_8439():
    stream = masks.keystream(bytes(32), 16).tobytes().hex()
    assert stream.startswith("76b8e0ada0f13d90405d6ae55386bd28bdd219b8a08ded1aa836efcc8b770dc7")
    assert stream[128:].startswith("9f07e7be5551387a98ba977c732d080dcb0f29a048e3656912c6")


def test_a_key_of_low_order_is_refused():
    with pytest.raises(DmcError, match="known secret"):
        masks.agreed(bytes(range(32)), bytes(32))


@pytest.mark.parametrize("n", [1, 2, 3, 27, 28, 70])
def test_the_masks_cancel_exactly_in_any_order(n):
    values = np.random.default_rng(n).normal(size=(n, 50)) * 1e6
    given, plain = answers(values, [b"one"] * n), [masks.to_fixed(own, n) for own in values]
    np.testing.assert_array_equal(masks.add(given[::-1]), masks.add(plain))
    np.testing.assert_allclose(masks.from_fixed(masks.add(given)), values.sum(axis=0), atol=1e-5)


def test_any_answers_short_of_all_look_uniform():
    given = answers(np.ones((5, 2000)), [b"one"] * 5)
    for size in range(1, 5):
        assert all(looks_uniform(masks.add(some)) for some in combinations(given, size))
    assert not looks_uniform(masks.add(given))


def test_so_do_they_where_each_site_pairs_with_few_others():
    given = answers(np.ones((60, 1000)), [b"one"] * 60)
    for first, end in [(0, 1), (0, 30), (1, 60), (10, 45)]:  # Runs on the ring cancel the most.
        assert looks_uniform(masks.add(given[first:end]))


def test_answers_to_different_requests_do_not_cancel():
    values = np.ones((3, 2000))
    assert looks_uniform(masks.add(answers(values, [b"one", b"one", b"two"])))
    first, second = (answers(values, [context] * 3)[0] for context in (b"one", b"two"))
    assert looks_uniform(first - second)


def test_the_neighbours_are_few_and_mutual_and_stay_connected_without_half_of_the_sites():
    n = 1000
    links = np.zeros((n, n), bool)
    for place in range(n):
        links[place, list(masks.neighbours(place, n))] = True
    assert (links == links.T).all() and links.sum(axis=1).max() < 40
    for seed in range(20):
        honest = np.random.default_rng(seed).permutation(n)[: n // 2]
        assert connected_components(links[np.ix_(honest, honest)])[0] == 1


@pytest.mark.parametrize("value", [2.0**39 / 100, -(2.0**39) / 100, 1e300, np.inf, np.nan])
def test_a_value_that_could_wrap_the_total_is_refused(value):
    with pytest.raises(masks.Overflow):
        masks.to_fixed(np.array([0, value]), 100)


def test_the_largest_values_that_pass_add_up_without_wrapping():
    values = np.array([1, -1]) * 2.0**39 / 100 * (1 - 1e-12)
    total = masks.from_fixed(masks.add([masks.to_fixed(values, 100)] * 100))
    np.testing.assert_allclose(total, 100 * values)
