import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array
from scipy.stats import beta, norm
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

from dmc_dask import DistributedMixture, DmcError, Gaussian, Privacy, Site, VonMisesFisher
from dmc_dask.cli.privacy import protection
from dmc_dask.io.formats import read_release
from dmc_dask.privacy import differential, noise
from dmc_dask.privacy.bounded import bounded_sums
from dmc_dask.privacy.bounded.base import SENSITIVITY
from dmc_dask.protocol.files import release_json
from dmc_dask.records.blocks import Table
from dmc_dask.records.convert import as_block
from tests.makers import MAKERS, make_case, split, take
from tests.privacy.commands import dmc
from tests.privacy.releasing import joined, release, round_release

pytest.importorskip("opendp")

PRIVATE = Privacy(epsilon=1, delta=1e-6, bounds=(-20, 20))
COVERED = [
    n for n in MAKERS if n.startswith(("gaussian", "vmf")) and not ("hmm" in n or "idf" in n)
]


@pytest.mark.parametrize("name", COVERED)
def test_no_record_moves_the_sums_by_more_than_the_sensitivity(name):
    case, rng = make_case(name, 60), np.random.default_rng(0)
    model, bounded = (
        release(case.data, case.family, 1, 1, Privacy.off()).model,
        bounded_sums(case.family),
    )
    d = len(model.schema.columns)
    scales = 10.0 ** np.array([-160, -3, 0, 0, 0, 1, 1, 5, 90]).repeat(12)
    records = rng.normal(size=(len(scales), d)) * scales[:, None]
    records[::3] *= np.eye(d)[rng.integers(d, size=len(records[::3]))]
    if name != "vmf-text":
        records[rng.random(records.shape) < 0.1] = np.nan
        block = Table.of_values(records)
    else:
        block = as_block(csr_array(records), case.family, None)
    block, group = bounded.prepare(block, None), np.zeros(1, np.intp)
    each = [bounded.sums(model.components, block[i : i + 1], group)[0] for i in range(len(block))]
    squares = [sum(int(value) ** 2 for value in row) for row in each]
    assert 0.9 * SENSITIVITY**2 < max(squares) <= SENSITIVITY**2

    whole = np.flatnonzero(~np.isnan(records).any(axis=1))  # gaps are drawn afresh each time
    together = bounded.sums(model.components, block[whole], np.zeros(len(whole), np.intp))
    assert np.array_equal(together[0], sum((each[i] for i in whole), 0 * each[0]))


@pytest.mark.parametrize("epsilon, delta", [(0.01, 1e-9), (1, 1e-6), (8, 1e-3), (2000, 1e-6)])
def test_the_noise_meets_the_exact_condition_for_gaussians_with_little_to_spare(epsilon, delta):
    """Gaussian queries compose to one, whose delta Balle and Wang (2018) give exactly."""
    mu = np.sqrt(sum((SENSITIVITY / s) ** 2 for s in noise.scales(epsilon, delta, (0.1, 1, 1, 3))))

    def exact_delta(mu):
        beyond = np.exp(epsilon + norm.logcdf(-epsilon / mu - mu / 2))
        return norm.cdf(-epsilon / mu + mu / 2) - beyond

    assert exact_delta(mu) <= delta < exact_delta(1.25 * mu)


@pytest.mark.parametrize("k", [1, 2, 5])
def test_a_release_asks_exactly_the_queries_that_were_accounted_for(k, monkeypatch):
    spent, answer = [], noise.Allowance.answer

    def noting(self, sums):
        noisy, deviation = answer(self, sums)
        spent.append(deviation**-2)
        return noisy, deviation

    monkeypatch.setattr(noise.Allowance, "answer", noting)
    release(make_case("gaussian-full", 50).data, Gaussian(), local=k, privacy=PRIVATE)
    (single,) = noise.scales(1.0, 1e-6, (1.0,))
    assert sum(spent) == pytest.approx((SENSITIVITY / single) ** 2, rel=1e-3)


def shown_epsilon(statistic, before, after, trials):
    """A lower bound on epsilon, at 99.9% confidence, from one threshold on a statistic."""
    pilot, scores = (
        [np.array([statistic(data) for _ in range(n)]) for data in (before, after)]
        for n in (10, trials)
    )
    threshold = (np.median(pilot[0]) + np.median(pilot[1])) / 2
    false, true = ((s > threshold).sum() for s in scores)
    least_true = beta.ppf(5e-4, true, trials - true + 1) if true else 1e-9
    return np.log(least_true / beta.ppf(1 - 5e-4, false + 1, trials - false + 1e-9))


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["count", "first", "round"])
@pytest.mark.parametrize("family", [Gaussian(), VonMisesFisher()], ids=str)
def test_neighbours_cannot_be_told_apart_unless_the_noise_is_cut(family, stage, monkeypatch):
    before = np.random.default_rng(0).normal([5, 0], 1, size=(40, 2))
    after, model = joined(before, [[5, 19]]), release(before, family, 1, 1).model

    def statistic(data):
        if stage == "round":
            return next(round_release(data, model, privacy=PRIVATE).statistics.items())[1][0, 1]
        made = release(data, family, 1, 1, PRIVATE)
        return made.n_records if stage == "count" else made.model.components.means[0, 1]

    assert shown_epsilon(statistic, before, after, 80) < 1
    scales = noise.scales
    monkeypatch.setattr(noise, "scales", lambda *given: [s / 100 for s in scales(*given)])
    assert shown_epsilon(statistic, before, after, 50) > 1


@pytest.mark.slow
@pytest.mark.parametrize("name", COVERED)
def test_private_releases_find_the_clusters(name, tmp_path):
    case = make_case(name, 9000 if name.startswith("gaussian") else 15000)
    fitted = DistributedMixture(3, case.family, privacy=PRIVATE, n_virtual=0, n_init=4)
    fitted.fit(split(case, 2))
    assert adjusted_rand_score(case.labels, fitted.predict(case.data)) > 0.9
    (tmp_path / "site.json").write_text(release_json(fitted.releases_[0]))
    assert read_release(tmp_path / "site.json").privacy == PRIVATE


@pytest.mark.parametrize("name", ["gaussian-full", "vmf-sphere"])
def test_private_rounds_keep_the_clusters(name):
    case = make_case(name, 6000)
    fitted = DistributedMixture(3, case.family, privacy=PRIVATE, n_virtual=0, rounds=2)
    fitted.fit(split(case, 2))
    assert [r.privacy.epsilon for r in fitted.round_releases_] == [1] * 4
    assert adjusted_rand_score(case.labels, fitted.predict(case.data)) > 0.9


def test_nothing_else_depends_on_the_records():
    """With the noisy answers held fixed, any two tables give one release."""
    rng, texts = np.random.default_rng(0), set()
    tables = [rng.normal(size=(500, 3)), np.full((1, 3), 7.0), np.array([[1e9, np.nan, 0]] * 12)]
    for table in tables:
        answers = np.random.default_rng(1)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(noise, "_gaussian", lambda scale, answers=answers: (
                lambda sums: answers.normal(5 * scale, scale, len(sums))
            ))  # fmt: skip
            patch.setattr(noise, "scales", lambda *given: [9.0 * SENSITIVITY] * len(given[2]))
            texts.add(release_json(release(table, Gaussian(), 2, 4, PRIVATE)))
    assert len(texts) == 1


def test_the_noise_does_not_come_from_the_seed():
    data = make_case("gaussian-full").data
    made = [release(data, Gaussian(), 1, 1, PRIVATE, seed=7) for _ in range(6)]
    assert len({r.model.components.means[0, 0] for r in made}) == 6
    assert len({r.n_records for r in made}) > 1 and made[0].log_privacy is None


@pytest.mark.parametrize("name", COVERED)
def test_a_site_of_one_record_is_not_refused_and_its_release_is_valid(name, tmp_path):
    case = make_case(name, 20)
    made = release(take(case.data, [0]), case.family, 2, 2, PRIVATE)
    (tmp_path / "site.json").write_text(release_json(made))
    assert np.isfinite(read_release(tmp_path / "site.json").model.score(case.data))


def test_bounds_go_by_name_or_by_the_files_order_and_clip():
    values = np.random.default_rng(0).normal([5000, 0.5, 50], [100, 0.1, 1], size=(20_000, 3))
    frame = pd.DataFrame(values, columns=["z", "a", "m"])
    by_name = {"M": (0, 40), "a": (0, 1), "z": (0, 10_000)}
    for bounds in by_name, ([0, 0, 0], [10_000, 1, 40]):
        made = release(frame, Gaussian(), 1, 1, Privacy(epsilon=1, bounds=bounds))
        assert made.model.components.means[0] == pytest.approx([5000, 0.5, 40], rel=0.02)
        assert np.sqrt(made.model.components.variances[0, :2]) == pytest.approx([100, 0.1], rel=0.2)


@pytest.mark.parametrize("covariance", ["full", "diag", "spherical"])
def test_noise_carries_no_component_beyond_the_bounds(covariance):
    answers = np.random.default_rng(0).integers(1, 6, size=(30, 8))
    made = release(answers, Gaussian(covariance), privacy=Privacy(epsilon=0.3, bounds=(1, 5)))
    components = made.model.components
    assert np.abs(components.means - 3).max() <= 2 and components.variances.max() < 4.001
    assert "mostly noise" in protection(replace(made, n_records=30))
    assert "mostly noise" not in protection(replace(made, n_records=30_000))


def test_a_column_that_the_site_never_recorded_is_absent():
    data = make_case("gaussian-full", 5000).data
    data[:, 1] = np.nan
    assert release(data, Gaussian(), privacy=PRIVATE).model.absent_columns() == ["x1"]


@pytest.mark.parametrize("name", [name for name in MAKERS if name not in COVERED])
def test_other_families_refuse(name):
    case = make_case(name, 50)
    with pytest.raises(DmcError, match="epsilon"):
        release(case.data, case.family, privacy=PRIVATE)


def test_what_would_void_the_guarantee_is_refused(blobs):
    data, fitted = blobs[0], GaussianMixture(2).fit(blobs[0])
    for privacy, site, message in (
        (Privacy(epsilon=1), data, "needs bounds"),
        (Privacy(epsilon=1, bounds={"x0": (0, 1)}), data, "'x1' has no bounds"),
        (Privacy(epsilon=1, bounds=([0] * 3, 1)), data, "bounds for 3 columns"),
        (PRIVATE, Site("a", data, model=fitted), "fitted elsewhere"),
        (Privacy(epsilon=1, bounds=(0, 1), budget=2), data, "as a path"),
    ):
        with pytest.raises(DmcError, match=message):
            DistributedMixture(2, privacy=privacy).fit([site])


def test_without_opendp_the_message_names_it(blobs, monkeypatch):
    monkeypatch.setitem(sys.modules, "opendp.measurements", None)
    with pytest.raises(DmcError, match="pip install opendp"):
        release(blobs[0], Gaussian(), privacy=PRIVATE)


@pytest.mark.parametrize("family", [Gaussian(), VonMisesFisher()], ids=lambda family: family.name)
def test_every_query_that_the_noise_was_sized_for_is_made(family, monkeypatch):
    made, allowance = [], differential.Allowance
    monkeypatch.setattr(
        differential, "Allowance", lambda *a: made.append(allowance(*a)) or made[-1]
    )
    data = np.random.default_rng(0).normal(size=(500, 3))
    release(data, family, 2, privacy=Privacy(epsilon=1, bounds=(-4, 4)))
    assert [each._scales for each in made] == [[]]


@pytest.mark.parametrize("family", [Gaussian("diag"), VonMisesFisher()], ids=lambda f: f.name)
def test_only_terms_that_many_records_hold_are_named_unless_they_are_public(family):
    counts = np.random.default_rng(0).random((2000, 40)) < np.r_[[0.5] * 5, [0.002] * 35]
    frame = pd.DataFrame(counts * 1.0).add_prefix("term")
    made = release(frame, family, 1, 1, Privacy(epsilon=1, bounds=(0, 1)))
    assert made.model.schema.columns == tuple(frame.columns[:5])
    public = Privacy(epsilon=1, bounds=dict.fromkeys(frame.columns, (0, 1)))
    assert len(release(frame, family, 1, 1, public).model.schema.columns) == 40
    with pytest.raises(DmcError, match="Make the columns public"):
        release(frame[:20], family, 1, 1, Privacy(epsilon=1, bounds=(0, 1)))


def test_no_record_decides_how_the_others_are_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [f"3.{i % 90 + 10:03}\t2.{i % 70 + 10:03}\n" for i in range(3000)]
    options = "-k 1 --epsilon 1 --bounds 0:5000"
    for name, extra in ("plain", []), ("odd", ["2.500,5\t2.014\n"]):
        Path(f"{name}.tsv").write_text("".join(["a\tb\n", *extra, *rows]))
    dmc(f"release plain.tsv {options} -o plain.json")
    assert read_release("plain.json").model.components.means.max() < 100
    with pytest.raises(DmcError, match="row 1"):
        dmc(f"release odd.tsv {options} -o odd.json")
    dmc(f"release odd.tsv {options} --decimal , -o odd.json")
    assert read_release("odd.json").model.components.means.min() > 1500
