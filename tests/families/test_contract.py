"""What every family must do."""

import numpy as np
import pytest
from scipy.special import logsumexp, softmax
from sklearn.metrics import adjusted_rand_score

from dmc_dask import DistributedMixture, Mixture, Privacy, load
from dmc_dask.io.formats import read_release
from dmc_dask.mixture.em import expect, m_step, over, run_em, tally
from dmc_dask.protocol.files import release_json
from dmc_dask.records.convert import as_block
from dmc_dask.records.source import Source
from tests.makers import MAKERS, make_case, split
from tests.summing import transcript


@pytest.fixture(scope="module", params=MAKERS)
def case(request):
    return make_case(request.param)


@pytest.fixture(scope="module")
def pooled(case):
    return Mixture(3, case.family).fit(case.data)


@pytest.fixture(scope="module")
def federated(case):
    return DistributedMixture(3, case.family, n_init=2).fit(split(case, 3))


@pytest.fixture(scope="module")
def block(case, pooled):
    return pooled.model_.prepare(as_block(case.data, case.family))


def assert_same_totals(first, second):
    np.testing.assert_allclose(first.counts, second.counts, rtol=1e-9)
    for (name, a), (_, b) in zip(first.statistics.items(), second.statistics.items(), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-7, atol=1e-7, err_msg=name)


def test_pooled_fit_finds_the_clusters(case, pooled):
    assert adjusted_rand_score(case.labels, pooled.predict(case.data)) > 0.95


def test_one_round_finds_the_clusters(case, federated):
    assert adjusted_rand_score(case.labels, federated.predict(case.data)) > 0.95


def test_statistics_add(pooled, block):
    model = pooled.model_
    assert_same_totals(expect(model, block[:77]) + expect(model, block[77:]), expect(model, block))


def test_a_weight_counts_like_copies(pooled, block):
    copies = np.random.default_rng(1).integers(3, size=len(block))
    weighted = expect(pooled.model_, block.reweighted(copies))
    repeated = expect(pooled.model_, block[np.arange(len(block)).repeat(copies)])
    assert_same_totals(weighted, repeated)
    assert weighted.log_likelihood == pytest.approx(repeated.log_likelihood, rel=1e-10)


def test_the_fused_step_agrees_with_its_parts(pooled, block):
    model = pooled.model_
    joint = model.family.log_density(model.components, block) + model.log_weights[:, None]
    fused = expect(model, block)
    assert_same_totals(fused, tally(model, block, softmax(joint, axis=0)))
    assert fused.log_likelihood == pytest.approx(logsumexp(joint, axis=0).sum(), rel=1e-10)


def test_the_likelihood_does_not_fall(federated, case):
    model = federated.model_
    source = Source.of(model.prepare(as_block(case.data, case.family, model.schema)))
    history = np.array(run_em(model, over(source), 6, 0).history)
    assert history[-1] > history[0]
    assert (np.diff(history) > -1e-6 * np.abs(history[1:])).all()


def test_samples_come_from_their_components(pooled):
    records, labels = pooled.sample(300)
    assert (pooled.predict(records) == labels).mean() > 0.9
    assert (np.diff(labels) < 0).any()
    assert not np.array_equal(labels, pooled.sample(300)[1])


def test_a_saved_model_scores_the_same(case, federated, tmp_path):
    federated.save(tmp_path / "model.json")
    scores = load(tmp_path / "model.json").score_samples(case.data)
    np.testing.assert_allclose(scores, federated.score_samples(case.data), rtol=1e-13)


def test_a_release_survives_its_file(federated, tmp_path):
    text = release_json(federated.releases_[0])
    (tmp_path / "site.json").write_text(text)
    assert release_json(read_release(tmp_path / "site.json")) == text


def test_released_components_rest_on_enough_records(federated):
    for release in federated.releases_:
        assert release.model.weights.min() * release.n_records >= 11 - 1e-9


def test_an_open_round_is_an_em_step_on_the_pooled_records(case):
    mixture = DistributedMixture(3, case.family, rounds=2, privacy=Privacy.off(), n_init=1)
    with transcript() as seen:
        mixture.fit(split(case, 3))
    for totals in seen[0], seen[-1]:
        model = totals.model
        pooled = expect(model, model.prepare(as_block(case.data, case.family, model.schema)))
        scores = (m.score_samples(case.data) for m in (totals.step(), m_step(model, pooled)))
        # A sum keeps seven digits of one record.
        np.testing.assert_allclose(*scores, rtol=1e-6, atol=1e-6)
        assert totals.score == pytest.approx(model.score(case.data), abs=1e-6)


def test_gated_rounds_keep_the_clusters(case):
    fitted = DistributedMixture(3, case.family, rounds=2, n_init=2).fit(split(case, 3))
    assert adjusted_rand_score(case.labels, fitted.predict(case.data)) > 0.95
    assert all(site["round_bytes"] > 0 for site in fitted.summary_["sites"].values())


def test_clusters_are_described(federated):
    assert all(cluster["traits"] for cluster in federated.summary_["clusters"])
