"""Hidden Markov families against brute force and hmmlearn, and on awkward input."""

import itertools
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hmmlearn import hmm
from scipy.stats import norm
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score

from dmc_dask import CategoricalHMM, DistributedMixture, DmcError, GaussianHMM, Mixture, Site, load
from dmc_dask.families.hmm import estep, to_hmmlearn
from dmc_dask.mixture.em import expect, m_step
from dmc_dask.privacy.local import Request, fit_and_release
from dmc_dask.records.convert import as_block
from dmc_dask.records.source import Source
from tests.makers import make_case

FAMILIES = [CategoricalHMM(3), CategoricalHMM(7), GaussianHMM(6), GaussianHMM(3, 2)]


def noise(family, sizes, seed=0):
    rng = np.random.default_rng(seed)
    if isinstance(family, CategoricalHMM):
        return [rng.integers(5, size=n) // rng.integers(1, 3, n) for n in sizes]
    return [rng.normal(size=(n, 3)).cumsum(axis=0) % 4 for n in sizes]


def rough(family, sequences, k=1):
    return Mixture(k, family, n_init=1, max_iter=1).fit(sequences)


def stacked(sequences):
    return np.concatenate([s.reshape(len(s), -1) for s in sequences]), list(map(len, sequences))


def sticky_and_alternating(sizes, rng):
    labels = np.arange(len(sizes)) % 2
    moves = (rng.random(n) < (0.05, 0.95)[label] for n, label in zip(sizes, labels, strict=True))
    return [np.array([10001, 70002])[move.cumsum() % 2] for move in moves], labels


@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_each_component_scores_as_in_hmmlearn(family):
    sequences = noise(family, [1, 2, 3, 17, 64, 65, 300, *range(20, 40)])
    fitted = rough(family, sequences, k=2)
    model = fitted.model_
    ours = family.log_density(model.components, model.prepare(as_block(sequences, family)))
    theirs = [[peer.score(*stacked([s])) for s in sequences] for peer in to_hmmlearn(fitted)]
    # A probability near 1 is exact only to rounding, so its logarithm needs an absolute bound.
    np.testing.assert_allclose(ours, theirs, rtol=1e-11, atol=1e-14)


@pytest.mark.parametrize("family", FAMILIES, ids=str)
@pytest.mark.parametrize("segmented", [False, True])
def test_a_step_is_hmmlearns(family, segmented, monkeypatch):
    sequences = noise(family, [1, 2, 64, 65, 128, 500, 2001, *range(30, 130, 9)])
    model = rough(family, sequences).model_
    if segmented:
        monkeypatch.setattr(estep, "_BUFFER_CELLS", 0)
    totals = expect(model, model.prepare(as_block(sequences, family)))
    (ours,), (theirs,) = to_hmmlearn(m_step(model, totals)), to_hmmlearn(model)
    assert totals.log_likelihood == pytest.approx(theirs.score(*stacked(sequences)), rel=1e-11)

    if isinstance(theirs, hmm.GaussianHMM):
        theirs.covars_prior = 0
    before = getattr(theirs, "means_", None)
    theirs.set_params(n_iter=1).fit(*stacked(sequences))
    if isinstance(theirs, hmm.GMMHMM):  # which measures variances about the old means
        theirs.covars_ -= (theirs.means_ - before) ** 2
    for name in ("startprob_", "transmat_", "emissionprob_", "weights_", "means_", "covars_"):
        if hasattr(theirs, name):
            np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), atol=2e-6)


@pytest.mark.parametrize("family", FAMILIES, ids=str)
@pytest.mark.parametrize("moving", [1, 1e-2, 1e-9], ids=["forgets", "slowly", "never"])
def test_chunked_forward_backward_gives_the_sums_of_a_plain_pass(family, moving, monkeypatch):
    sequences = noise(family, [20_003, 8193, 1024, 40, 7])
    model = rough(family, sequences, k=2).model_
    stay = np.eye(family.n_states) * (1 - moving)
    changed = {"transitions": stay + moving * model.components.transitions}
    for name in {"emissions", "means", "variances"} & dict(model.components.items()).keys():
        own = getattr(model.components, name)  # states that look alike are hard to forget
        changed[name] = 0.01 * own + 0.99 * own.mean(axis=1, keepdims=True)
    components = replace(model.components, **changed)
    block = model.prepare(as_block(sequences, family))
    shares = np.random.default_rng(0).uniform(0.5, 2, (2, len(block)))

    def results():
        counts, log_likelihood, fused = family.expect(components, np.log([0.4, 0.6]), block)
        sums = [*fused.items(), *family.statistics(components, block, shares).items()]
        return [
            counts,
            log_likelihood,
            family.log_density(components, block),
            *(s for _, s in sums),
        ]

    assert estep._n_chunked(block.lengths) == 3
    chunked = results()
    monkeypatch.setattr(estep, "_n_chunked", lambda _: 0)
    for found, expected in zip(chunked, results(), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9)


def test_missing_cells_are_marginalised_as_by_summing_over_paths():
    family = GaussianHMM(3, 2)
    fitted = rough(family, noise(family, [30] * 10))
    steps = noise(family, [4], seed=1)[0]
    steps[0, 1] = steps[2] = np.nan
    cells = norm.pdf(steps[:, None, None], fitted.means_[0], np.sqrt(fitted.variances_[0]))
    emitted = (np.nanprod(cells, axis=-1) * fitted.mixing_[0]).sum(axis=-1)
    expected = sum(
        fitted.starts_[0, path[0]]
        * fitted.transitions_[0, path[:-1], path[1:]].prod()
        * emitted[range(4), path].prod()
        for path in itertools.product(range(3), repeat=4)
    )
    assert fitted.score([steps]) == pytest.approx(np.log(expected), rel=1e-12)


@pytest.mark.parametrize("missing", [None, np.nan])
def test_a_missing_symbol_is_any_symbol(missing):
    fitted = rough(CategoricalHMM(3), ["abcabc", "aabbcc", "cbacba"])
    filled = np.exp(fitted.score_samples([["a", symbol, "c"] for symbol in "abc§"])).sum()
    assert fitted.score([["a", missing, "c"]]) == pytest.approx(np.log(filled), rel=1e-12)


@pytest.mark.parametrize("family", FAMILIES[::3], ids=str)
def test_samples_have_the_models_statistics(family):
    model = rough(family, noise(family, [5, 30, 30, 30] * 20)).model_
    drawn, _ = model.draw(8000, np.random.default_rng(0))
    stepped = m_step(model, expect(model, drawn))
    for (name, a), (_, b) in zip(model.components.items(), stepped.components.items(), strict=True):
        np.testing.assert_allclose(a, b, atol=0.03, err_msg=name)
    assert set(drawn.lengths) == {5, 28, 29, 30, 31}


def test_unseen_symbols_score_finitely_and_integers_keep_their_meaning_in_hmmlearn(tmp_path):
    rough(CategoricalHMM(2), [[0, 1, 3, 3, 1, 0], [3, 3, 0]]).save(tmp_path / "model.json")
    fitted = load(tmp_path / "model.json")
    assert np.isfinite(fitted.score_samples([[0, 2, 1], [7]])).all()
    assert set(np.concatenate(fitted.sample(50)[0])) == {0, 1, 3}
    (peer,) = to_hmmlearn(fitted)
    assert peer.symbols_ == ["0", "1", None, "3", None]
    assert peer.score([[3], [0], [4]]) == pytest.approx(fitted.score([[3, 0, 7]]))


def test_one_far_step_leaves_a_valid_model():
    steps = np.append(np.random.default_rng(0).normal(size=60), 500)
    fitted = Mixture(1, GaussianHMM()).fit([steps])
    fitted.family.validate(fitted.model_.components, fitted.model_.schema)
    assert to_hmmlearn(fitted)[0].score(steps[:, None]) == pytest.approx(fitted.score([steps]))
    assert np.isfinite(fitted.score([[1e100, 0.0]]))


@pytest.mark.filterwarnings("ignore::dmc_dask.errors.DmcWarning")
@pytest.mark.parametrize("family", FAMILIES[::3], ids=str)
@pytest.mark.parametrize("sizes", [[1] * 20, [1, 2, 50]])
def test_very_short_sequences_give_a_valid_model(family, sizes):
    sequences = noise(family, sizes)
    fitted = Mixture(2, family).fit(sequences)
    family.validate(fitted.model_.components, fitted.model_.schema)
    assert np.isfinite(fitted.score(sequences))
    with pytest.raises(DmcError, match="Sequence 2 is empty"):
        fitted.predict([sequences[0], []])


def test_sticky_and_alternating_sequences_of_any_length_are_told_apart():
    rng = np.random.default_rng(0)
    sequences, labels = sticky_and_alternating(np.geomspace(5, 5000, 40).astype(int), rng)
    assert adjusted_rand_score(labels, Mixture(2, CategoricalHMM()).fit_predict(sequences)) == 1
    fitted = DistributedMixture(2, CategoricalHMM(), n_init=1).fit([sequences])
    assert adjusted_rand_score(labels, fitted.predict(sequences)) == 1


@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (1, 1.7e9), ([1e4, 1], 0)])
def test_units_do_not_matter(scale, offset):
    family, sequences, labels = make_case("gaussian-hmm", 150)
    found = Mixture(3, family).fit_predict([s * scale + offset for s in sequences])
    assert adjusted_rand_score(labels, found) > 0.95


@pytest.mark.filterwarnings("ignore::dmc_dask.errors.DmcWarning")
@pytest.mark.parametrize("filler", [np.nan, 3.0])
def test_a_channel_that_one_site_lacks_or_never_varies_does_not_decide(filler):
    family, sequences, labels = make_case("gaussian-hmm", 400)
    rng = np.random.default_rng(0)
    extra = [
        rng.normal(3, 1, len(s)) if i < 200 else np.full(len(s), filler)
        for i, s in enumerate(sequences)
    ]
    sequences = [np.column_stack(pair) for pair in zip(sequences, extra, strict=True)]
    fitted = DistributedMixture(3, family, n_init=2).fit([sequences[:200], sequences[200:]])
    assert adjusted_rand_score(labels, fitted.predict(sequences)) > 0.95
    np.testing.assert_allclose(fitted.means_[..., 2], 3, atol=0.4)


def test_sites_may_have_seen_different_symbols():
    rng = np.random.default_rng(0)
    words = [["up", "down"], ["up", 7]]
    sites = [[[pair[i] for i in rng.integers(2, size=15)] for _ in range(40)] for pair in words]
    fitted = DistributedMixture(2, CategoricalHMM(2), n_init=1).fit(sites)
    assert fitted.model_.schema.levels == {"x0": ("7", "down", "up")}
    assert adjusted_rand_score([0] * 40 + [1] * 40, fitted.predict(sites[0] + sites[1])) == 1
    assert {cluster["traits"][0]["name"] for cluster in fitted.summary_["clusters"]} == {
        "symbol=7",
        "symbol=down",
    }


@pytest.mark.parametrize("family", [CategoricalHMM(), GaussianHMM()], ids=str)
def test_a_million_steps_need_little_memory(family):
    model = rough(family, noise(family, [100] * 4)).model_
    (steps,) = noise(family, [1_000_000])
    block = model.prepare(as_block([steps], family))
    tracemalloc.start()
    totals = expect(model, block)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6
    assert totals.statistics.transitions.sum() == pytest.approx(999_999, rel=1e-9)
    peer = to_hmmlearn(model)[0].set_params(implementation="scaling")
    assert totals.log_likelihood == pytest.approx(peer.score(*stacked([steps])), rel=1e-9)


def test_starts_see_a_bounded_number_of_steps():
    family = CategoricalHMM()
    block = as_block(noise(family, [10, 20, 400_000, 500_000]), family)
    excerpt = family.excerpt(block, 2, np.random.default_rng(0))
    assert excerpt.lengths.tolist() == [10, 20, 124_985, 124_985]
    np.testing.assert_array_equal(excerpt[3:].steps.codes, block[3:].steps.codes[:124_985])
    assert block.cropped(10**6) is block


def test_profiles_give_the_shares_and_moments_of_real_steps():
    family, sequences, _ = make_case("gaussian-hmm")
    fitted = Mixture(3, family).fit(sequences)
    model, found = fitted.model_, fitted.predict(sequences)
    for j, traits in enumerate(family.profile(model.components, model.weights, model.schema, 6)):
        own = [s[:, 0] for s, label in zip(sequences, found, strict=True) if label == j]
        change = np.sqrt(np.mean(np.concatenate([np.diff(s) for s in own]) ** 2))
        values = {trait.name: trait.value for trait in traits}
        assert values["x0"] == pytest.approx(np.concatenate(own).mean(), abs=0.2)
        assert values["x0 (deviation)"] == pytest.approx(np.concatenate(own).std(), abs=0.1)
        assert values["x0 (change per step)"] == pytest.approx(change, abs=0.1)

    sequences, _ = sticky_and_alternating([60] * 100, np.random.default_rng(0))
    model = Mixture(2, CategoricalHMM(2)).fit(sequences).model_
    profiles = model.family.profile(model.components, model.weights, model.schema)
    assert sorted(traits[0].value for traits in profiles) == pytest.approx([0.05, 0.95], abs=0.02)


@pytest.mark.parametrize(
    ("peer", "family"),
    [
        (hmm.CategoricalHMM(3), CategoricalHMM(3)),
        *(
            (hmm.GaussianHMM(2, kind), GaussianHMM(2))
            for kind in ("diag", "full", "tied", "spherical")
        ),
        *(
            (hmm.GMMHMM(2, 2, covariance_type=kind), GaussianHMM(2, 2))
            for kind in ("diag", "full", "tied", "spherical")
        ),
    ],
)
def test_a_fitted_hmmlearn_model_is_taken_over(peer, family):
    sequences = noise(family, [20] * 12)
    peer.set_params(n_iter=2, random_state=0).fit(*stacked(sequences))
    own = rough(family, sequences).model_
    _, components = family.from_external(peer, own.components, own.schema)
    taken = replace(own, components=components).score_samples(sequences).sum()
    # Correlations are dropped, and these channels have hardly any.
    exact = getattr(peer, "covariance_type", "diag") in ("diag", "spherical")
    assert taken == pytest.approx(peer.score(*stacked(sequences)), rel=1e-5 if exact else 0.1)


def test_hmmlearn_models_serve_as_a_sites_local_model():
    sequences, labels = sticky_and_alternating([25] * 120, np.random.default_rng(0))
    sequences = [(s > 10001).astype(int) for s in sequences]
    peers = [hmm.CategoricalHMM(2, init_params="st", n_iter=30, random_state=0) for _ in range(2)]
    for j, peer in enumerate(peers):
        peer.emissionprob_ = np.array([[0.9, 0.1], [0.1, 0.9]])
        peer.fit(*stacked(sequences[j:60:2]))
    sites = [Site("a", sequences[:60], model=peers), Site("b", sequences[60:])]
    fitted = DistributedMixture(2, CategoricalHMM(2), n_init=1).fit(sites)
    assert adjusted_rand_score(labels, fitted.predict(sequences)) == 1
    released = fitted.releases_[0].model.components.transitions
    assert 1e-3 < np.abs(released - [peer.transmat_ for peer in peers]).max() < 0.1

    words = [np.array(["no", "yes"])[s] for s in sequences]
    for family, data, cure in [
        (CategoricalHMM(3), sequences, "set n_states=2"),
        (CategoricalHMM(2), words, "symbols_"),
        (GaussianHMM(2), sequences, "cannot serve"),
    ]:
        with pytest.raises(DmcError, match=cure):
            fit_and_release(
                "a", Source.of(as_block(data, family)), Request(family, 2, fitted=peers)
            )


def test_sites_may_use_other_states_than_the_global_model():
    sequences, labels = sticky_and_alternating([25] * 160, np.random.default_rng(0))
    fitted = DistributedMixture(2, CategoricalHMM(2), local_family=CategoricalHMM(3), n_init=1)
    fitted.fit([sequences[:80], sequences[80:]])
    assert adjusted_rand_score(labels, fitted.predict(sequences)) == 1


def test_mistakes_are_named():
    for make in (lambda: CategoricalHMM(0), lambda: GaussianHMM(2.5), lambda: GaussianHMM(2, 999)):
        with pytest.raises(DmcError, match="whole number"):
            make()
    with pytest.raises(DmcError, match="gaussian-hmm"):
        Mixture(1, CategoricalHMM()).fit([np.ones((5, 2))])
    with pytest.raises(DmcError, match="Only a fitted mixture"):
        to_hmmlearn(Mixture(1, CategoricalHMM()))


@pytest.mark.parametrize("family", FAMILIES[::3], ids=str)
def test_damaged_parameters_are_refused(family):
    model = rough(family, noise(family, [20] * 5)).model_
    for name, array in model.components.items():
        with pytest.raises(DmcError):
            damaged = replace(
                model.components, **{name: array - (np.inf if name == "means" else 9)}
            )
            family.validate(damaged, model.schema)
    with pytest.raises(DmcError, match="states"):
        replace(family, n_states=9).validate(model.components, model.schema)


@pytest.mark.slow
def test_speakers_are_found_pooled_and_in_one_round(data):
    grouped = pd.read_csv(data / "japanese_vowels" / "japanese_vowels.csv").groupby("sequence")
    sequences = [steps.filter(regex=r"^x\d").to_numpy() for _, steps in grouped]

    def quality(fitted):
        return normalized_mutual_info_score(grouped["label"].first(), fitted.predict(sequences))

    sites, seeds = [sequences[i::3] for i in range(3)], range(5)
    pooled = [quality(Mixture(9, GaussianHMM(), random_state=s).fit(sequences)) for s in seeds]
    joint = [
        quality(DistributedMixture(9, GaussianHMM(), random_state=s).fit(sites)) for s in seeds
    ]
    assert min(pooled) > 0.89
    assert np.mean(joint) > np.mean(pooled) - 0.05
