"""No sequence can be read off a release of hidden Markov models."""

import numpy as np
import pytest

from dmc_dask import CategoricalHMM, GaussianHMM, Privacy
from dmc_dask.errors import TooFewRecords
from dmc_dask.families.hmm import lengths
from dmc_dask.privacy import local
from dmc_dask.privacy.local import Request, fit_and_release
from dmc_dask.privacy.synthesis import coarsened
from dmc_dask.protocol.files import release_json
from dmc_dask.records.convert import as_block
from dmc_dask.records.source import Source
from tests.privacy.releasing import OPEN

SYMBOLS, SIGNALS = CategoricalHMM(3), GaussianHMM(3)


def release(family, sequences, k=1, privacy=None):
    request = Request(family, k, k, privacy or OPEN)
    return fit_and_release("site", Source.of(as_block(sequences, family)), request)[0]


def cycles(n, rng, size=30):
    """a, b, c, a, ... with pauses; never backwards."""
    return [np.array([*"abc"])[(rng.random(size) < 0.5).cumsum() % 3] for _ in range(n)]


def signals(n, rng):
    return [rng.normal(size=(20, 2)) + 5 * rng.integers(2, size=(20, 1)) for _ in range(n)]


def backwards(model):
    """The probability of a after b."""
    return np.exp(model.score(["aabba"]) - model.score(["aabb"]))


def test_steps_do_not_count_as_records():
    with pytest.raises(TooFewRecords):
        release(SYMBOLS, cycles(10, np.random.default_rng(0), 5000))


def test_a_symbol_of_few_sequences_is_not_named():
    rng = np.random.default_rng(0)
    rare = [[*own, *["secret"] * 200] for own in cycles(4, rng)]
    assert "secret" not in release_json(release(SYMBOLS, cycles(60, rng) + rare))


@pytest.mark.parametrize("copies", [1, 12])
def test_a_transition_of_one_sequence_looks_like_one_of_none(copies):
    with_it, without, exact = [], [], []
    for seed in range(40):
        common = cycles(100, np.random.default_rng(seed))
        odd = [[*"aabbaabbaabbaabbccaabbccaabbcc"]] * copies
        with_it.append(backwards(release(SYMBOLS, common + odd).model))
        without.append(backwards(release(SYMBOLS, common).model))
        both = (release(SYMBOLS, own, privacy=Privacy.off()) for own in (common + odd, common))
        exact.append([backwards(made.model) for made in both])
    assert np.min(exact, axis=0)[0] > np.max(exact, axis=0)[1]
    assert abs(np.mean(with_it) - np.mean(without)) < 1.5 * np.std(without)


@pytest.mark.parametrize("sampled", [10_000, 40], ids=["whole", "sampled"])
def test_copies_in_different_blocks_count_once(sampled, monkeypatch):
    monkeypatch.setattr(local, "sample_size", lambda _: sampled)

    def released(seed, copies):
        rng, odd = np.random.default_rng(seed), [*"aabbaabbaabbaabbccaabbccaabbcc"]
        blocks = [as_block(cycles(10, rng) + [odd] * copies, SYMBOLS) for _ in range(8)]
        made, _ = fit_and_release("site", Source(lambda: blocks), Request(SYMBOLS, 1, 1, OPEN))
        return backwards(made.model)

    with_it, without = ([released(seed, copies) for seed in range(20)] for copies in (1, 0))
    assert np.mean(with_it) < 2 * np.mean(without)


def test_copies_do_not_name_a_symbol():
    sequences = cycles(60, np.random.default_rng(0)) + [[*"abc", "secret"]] * 8
    assert "secret" not in release_json(release(SYMBOLS, sequences))


def test_a_very_long_sequence_shows_neither_its_length_nor_its_habits():
    rng = np.random.default_rng(0)
    long = np.array([*"abc"])[(rng.random(100_000) < 0.3).cumsum() % 3]
    model = release(SYMBOLS, [*cycles(60, rng), long]).model
    assert model.components.lengths[0, lengths.bins(30)] == 1
    assert np.diag(model.components.transitions[0]) == pytest.approx(0.5, abs=0.1)


def test_a_bin_of_few_lengths_joins_its_neighbours():
    histogram = np.zeros(lengths.N_BINS)
    histogram[[0, 10, 11, 12, 20, 40]] = 1, 30, 3, 4, 9, 2
    joined = coarsened(histogram)
    assert dict(zip(np.flatnonzero(joined), joined[joined > 0], strict=True)) == {
        10: 31,
        12: 7,
        20: 11,
    }


@pytest.mark.parametrize("copies", [1, 3, 15])
@pytest.mark.parametrize("steps", [1, 20])
@pytest.mark.parametrize("scale", [1, 1e30])
def test_far_steps_leave_no_trace(copies, steps, scale):
    rng = np.random.default_rng(0)
    (odd,) = signals(1, rng)
    odd[:steps] = scale * rng.normal([612.5, -405], 1, (steps, 2))
    components = release(SIGNALS, signals(100, rng) + [odd] * copies, k=2).model.components
    assert np.abs(components.means).max() < 8
    assert components.variances.max() < 20
    assert components.floor.max() < 0.01


def test_two_releases_do_not_give_the_sequence_between_them():
    def estimate(sequences, extra, privacy):
        before, after = (
            release(GaussianHMM(1), own, privacy=privacy).model.components.means.ravel()
            for own in (sequences, [*sequences, extra])
        )
        return after * (len(sequences) + 1) - before * len(sequences)

    exact, gated = [], []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        # Sequences differ far more than their steps do, so noise by steps would hide nothing.
        extra, *sequences = rng.normal(size=(51, 1, 12)) + 0.1 * rng.normal(size=(51, 60, 12))
        exact.append(estimate(sequences, extra, Privacy.off()) - extra.mean(axis=0))
        gated.append(estimate(sequences, extra, OPEN) - extra.mean(axis=0))
    assert np.abs(exact).max() < 1e-6
    assert np.std(gated) == pytest.approx(np.sqrt(2 * 50), rel=0.35)
