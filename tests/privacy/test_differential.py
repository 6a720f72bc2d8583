import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array
from scipy.special import logsumexp
from scipy.stats import norm
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

from dmc_dask import DistributedMixture, DmcError, Gaussian, Mixed, Privacy, Site, VonMisesFisher
from dmc_dask.cli.privacy import protection
from dmc_dask.families.tabular import Tabular
from dmc_dask.io.formats import read_release
from dmc_dask.privacy import noise
from dmc_dask.privacy.bounded import bounded_sums
from dmc_dask.privacy.bounded.base import SENSITIVITY
from dmc_dask.privacy.differential import Plan
from dmc_dask.privacy.steps import PrivateRecords, Step
from dmc_dask.protocol.files import release_json
from dmc_dask.records.blocks import Table
from dmc_dask.records.convert import as_block
from dmc_dask.records.source import Source
from tests.makers import MAKERS, make_case, split, take
from tests.privacy.commands import dmc
from tests.privacy.private import CLINIC, TYPED, clinic, shown_epsilon, with_less_noise
from tests.privacy.releasing import joined, release

pytest.importorskip("opendp")

PRIVATE = Privacy(epsilon=1, delta=1e-6, bounds=(-20, 20))
COVERED = [
    n for n in MAKERS if n.startswith(("gaussian", "vmf")) and not ("hmm" in n or "idf" in n)
]


def lengths(model, block):
    """Of what each record adds to the sums, as a share of the sensitivity."""
    bounded, group = bounded_sums(model.family), np.zeros(1, np.intp)
    each = [bounded.sums(model, block[i : i + 1], group)[0] for i in range(len(block))]
    return np.array([sum(int(value) ** 2 for value in row) / SENSITIVITY**2 for row in each]), each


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
    block = bounded.prepare(block)
    squares, each = lengths(model, block)
    assert 0.9 < squares.max() <= 1

    whole = np.flatnonzero(~np.isnan(records).any(axis=1))  # gaps are drawn afresh each time
    together = bounded.sums(model, block[whole], np.zeros(len(whole), np.intp))
    assert np.array_equal(together[0], sum((each[i] for i in whole), 0 * each[0]))


@pytest.mark.parametrize("family", [TYPED, Mixed(["sex"], "diag")], ids=lambda f: f.name)
def test_nor_does_a_record_of_every_type_however_odd(family):
    table = clinic(80)[0]
    model = release(table, family, 1, 1, CLINIC).model
    table.loc[::2, ["age", "crp", "visits", "stage", "smoker"]] *= -1e9
    table.loc[::3, "sex"] = "unlisted"
    table = table.mask(np.random.default_rng(0).random(table.shape) < 0.1)
    squares, _ = lengths(model, as_block(table, family, None).conform(model.schema))
    assert 0.9 < squares.max() <= 1


def test_a_person_adds_one_row_however_many_they_have(monkeypatch):
    monkeypatch.setattr(noise, "with_noise", lambda sums, *_: sums)
    values, ids = np.r_[np.zeros(3), np.arange(500.0)], np.array(["a", "", "", *"b" * 500])
    block = replace(Table.of_values(values[:, None]), ids=ids)
    pieces = Source(lambda: [block[:200], block[200:]])
    records = PrivateRecords(pieces, Gaussian(), Privacy(epsilon=1, bounds=(0, 500)))
    model = bounded_sums(Gaussian()).first(records.schema, records.limits, False)
    sums = np.array([Step(model, 1.0, "drawn").noisy(records, 1) for _ in range(30)])
    assert np.allclose(sums[:, 0] / SENSITIVITY / 0.2, 4) and len(set(sums[:, 1])) > 20


@pytest.mark.parametrize("epsilon, delta", [(0.01, 1e-9), (1, 1e-6), (8, 1e-3), (2000, 1e-6)])
def test_the_noise_meets_the_exact_condition_for_gaussians_with_little_to_spare(epsilon, delta):
    """Gaussian queries compose to one, whose delta Balle and Wang (2018) give exactly."""
    mu = SENSITIVITY / noise.scale(noise.allowance(epsilon, delta), 1)

    def exact_delta(mu):
        beyond = np.exp(epsilon + norm.logcdf(-epsilon / mu - mu / 2))
        return norm.cdf(-epsilon / mu + mu / 2) - beyond

    assert exact_delta(mu) <= delta < exact_delta(1.25 * mu)


@pytest.mark.parametrize("n_sites, honest", [(1, 1), (2, 1), (3, 2), (4, 2), (5, 3), (466, 233)])
def test_the_honest_sites_alone_add_the_whole_noise(n_sites, honest):
    assert noise.honest_sites(n_sites) == honest
    shares = noise.with_noise(np.zeros(4000, np.int64), 0.02, honest) / SENSITIVITY
    assert honest * shares.var() == pytest.approx(1 / (2 * 0.02), rel=0.12)
    assert noise.deviation(0.02, honest, n_sites) ** 2 == pytest.approx(25 * n_sites / honest)


def test_a_part_of_a_study_may_hold_all_of_its_dishonest_half():
    assert [noise.honest_sites(n, 10) for n in range(1, 11)] == [1] * 6 + [2, 3, 4, 5]


@pytest.mark.parametrize("scale", [0.5, 0.7, 1, 2])
@pytest.mark.parametrize("n", [2, 3, 6])
def test_a_sum_of_discrete_gaussians_is_within_its_published_bound(scale, n):
    """Kairouz, Liu and Steinke (2021). Our scales are larger, and their excess is then nil."""
    one = -(np.arange(-60, 61) ** 2) / (2 * scale**2)
    total = one = one - logsumexp(one)
    for _ in range(n - 1):
        shifted = [
            np.pad(total + p, (i, 120 - i), constant_values=-np.inf) for i, p in enumerate(one)
        ]
        total = logsumexp(shifted, axis=0)
    k = np.arange(1, n)
    excess = 10 * np.exp(-2 * np.pi**2 * scale**2 * k / (k + 1)).sum()
    for order in 1.5, 2, 8, 20:
        divergence = logsumexp(order * total[1:] + (1 - order) * total[:-1]) / (order - 1)
        assert abs(divergence - order / (2 * n * scale**2)) <= excess + 1e-9


@pytest.mark.parametrize("family", [Gaussian(), VonMisesFisher()], ids=lambda f: f.name)
@pytest.mark.parametrize("k", [1, 2, 5])
def test_a_release_spends_all_of_its_epsilon_and_no_more(family, k, monkeypatch):
    spent, real = [], noise.with_noise
    monkeypatch.setattr(noise, "with_noise", lambda *a: spent.append(a[1]) or real(*a))
    release(make_case("gaussian-full", 50).data, family, local=k, privacy=PRIVATE)
    assert 0.999 < sum(spent) / noise.allowance(1.0, 1e-6) <= 1


@pytest.mark.parametrize("steps", [10, 17, 22, 23, 24, 60])
def test_a_plan_keeps_to_the_rounds_that_it_is_allowed(steps):
    first, stages = (plan := Plan(30, 10, 0.5, steps)).losses(presence=True)
    losses = np.r_[[first] if first else [], *stages]
    assert len(losses) == min(steps, plan.n_steps) and 0.4999 < losses.sum() <= 0.5


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["count", "first"])
@pytest.mark.parametrize("family", [Gaussian(), VonMisesFisher()], ids=str)
def test_neighbours_cannot_be_told_apart_unless_the_noise_is_cut(family, stage, monkeypatch):
    before = np.random.default_rng(0).normal([5, 0], 1, size=(40, 2))
    after = joined(before, [[5, 19]])

    def statistic(data):
        made = release(data, family, 1, 1, PRIVATE)
        return made.n_records if stage == "count" else made.model.components.means[0, 1]

    assert shown_epsilon(statistic, before, after, 80) < 1
    with_less_noise(monkeypatch)
    assert shown_epsilon(statistic, before, after, 50) > 1


@pytest.mark.slow
@pytest.mark.parametrize("rounds", [0, "auto"])
@pytest.mark.parametrize("name", COVERED)
def test_private_fits_find_the_clusters(name, rounds, tmp_path):
    case = make_case(name, 9000 if name.startswith("gaussian") else 15000)
    fitted = DistributedMixture(3, case.family, privacy=PRIVATE, n_virtual=0, rounds=rounds)
    fitted.fit(split(case, 2))
    assert adjusted_rand_score(case.labels, fitted.predict(case.data)) > 0.9
    assert len(fitted.releases_) == (2 if rounds == 0 else 0)
    for made in fitted.releases_:
        (tmp_path / "site.json").write_text(release_json(made))
        assert read_release(tmp_path / "site.json").privacy == PRIVATE


@pytest.mark.parametrize("family", [TYPED, Tabular(["sex"]), Mixed(["sex"])], ids=str)
def test_nothing_else_depends_on_the_records(family):
    """With the noisy answers held fixed, any two tables give one release."""
    table, texts, real = clinic(500)[0], set(), np.random.default_rng
    odd = table[:12].assign(age=1e9, crp=np.nan, visits=0.5, smoker=7, sex="secret")
    for records in table, table[:1], odd:
        answers = real(1)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(np.random, "default_rng", lambda *seed: real(*seed or [0]))
            patch.setattr(noise, "with_noise", lambda sums, *_, answers=answers: (
                answers.normal(500, 100, sums.size) * SENSITIVITY
            ))  # fmt: skip
            texts.add(release_json(release(records, family, 2, 4, CLINIC)))
    assert len(texts) == 1


def test_a_release_gives_the_means_and_shares_of_every_type(tmp_path):
    table, found = clinic(20_000)[0], []
    for _ in range(12):  # No seed fixes this noise.
        (tmp_path / "site.json").write_text(release_json(release(table, TYPED, 2, privacy=CLINIC)))
        model = read_release(tmp_path / "site.json").model
        found.append(model.weights @ model.components.means)
        women = model.weights @ model.components.probabilities[:, 0]
        assert women == pytest.approx((table["sex"] == "F").mean(), abs=0.03)
    means = dict(zip(model.schema.numeric, np.mean(found, axis=0), strict=True))
    assert means == pytest.approx(dict(table.drop(columns="sex").mean()), rel=0.03)
    assert TYPED.choices(model.components, model.schema)["crp"] == ("number", "log")


def test_levels_come_from_the_options_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = clinic(3000)[0][["age", "sex"]]
    table.assign(sex=["secret", "f", *table["sex"][2:]]).to_csv("north.csv", index=False)
    command = "release north.csv -k 1 --epsilon 1 --bounds 0:100 --categorical sex -o north.json"
    with pytest.raises(DmcError, match="--levels sex="):
        dmc(command)
    dmc(f"{command} --levels sex=F:M:X")
    assert read_release("north.json").model.schema.levels == {"sex": ("F", "M", "X")}
    assert "secret" not in Path("north.json").read_text()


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


@pytest.mark.parametrize("name", [name for name in MAKERS if "hmm" in name or "idf" in name])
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
    noise._gaussian.cache_clear()
    with pytest.raises(DmcError, match="pip install opendp"):
        release(blobs[0], Gaussian(), privacy=PRIVATE)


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
