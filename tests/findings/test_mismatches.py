import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from dmc_dask import DistributedMixture, DmcError, Mixed, Site, check
from dmc_dask.findings.mismatches import mismatches
from dmc_dask.findings.summaries import SHARES, ColumnSummary


def patients(n, rng, kinds=(0, 1, 2)):
    kind = rng.choice(kinds, n)
    return pd.DataFrame(
        {
            "age": rng.normal(40 + 15 * kind, 6).round(),
            "weight": rng.normal(90 - 10 * kind, 9),
            "pressure": rng.normal(115 + 20 * kind, 10).round(),
            "bili": np.exp(rng.normal(2 + 0.8 * kind, 0.5)),
            "smokes": (rng.random(n) < 0.2 + 0.3 * kind) * 1,
            "ward": np.where(rng.random(n) < 0.2 + 0.3 * kind, "icu", "general"),
        }
    )


def sites(seed, n=300, change=None, n_sites=3):
    rng = np.random.default_rng(seed)
    frames = [patients(n, rng) for _ in range(n_sites)]
    frames[1] = frames[1].assign(**change or {})
    return [Site(f"s{i}", frame) for i, frame in enumerate(frames)]


MISTAKES = {
    "pounds": {"weight": lambda f: f["weight"] * 2.2},
    "kPa": {"pressure": lambda f: f["pressure"] / 7.5},
    "mg/dl": {"bili": lambda f: f["bili"] / 17.1},
    "codes": {"smokes": lambda f: f["smokes"] + 1},
    "case": {"ward": lambda f: f["ward"].replace("icu", "ICU")},
    "words": {"ward": lambda f: f["ward"].map({"icu": "intensive", "general": "normal"})},
    "999": {"age": lambda f: f["age"].mask(f.index % 12 == 0, 999)},
    "-9": {"weight": lambda f: f["weight"].mask(f.index % 8 == 0, -9)},
    "zero": {"pressure": 0},
}


@pytest.mark.parametrize("n_sites", [2, 4])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_found_with_its_site_and_column(mistake, n_sites):
    (column,), found = MISTAKES[mistake], []
    for seed in range(10):
        each = check(sites(seed, change=MISTAKES[mistake], n_sites=n_sites)).mismatches
        assert all(m.column == column and "'s1'" in m.text for m in each)
        found.append(any(m.clear for m in each))
    assert np.mean(found) >= 0.9


def alarms(n, mixes, n_draws):
    """Among all the sites and some pairs and triples of them. Each holds a mix of clusters."""
    rng = np.random.default_rng(n)
    for _ in range(n_draws):
        frames = [patients(n, rng, mix) for mix in mixes]
        centres = rng.uniform(0, 40, (3, rng.integers(2, 9)))
        blobs = [rng.normal(centres[rng.choice(mix, n)]) for mix in mixes]
        for group in frames, blobs:
            summaries = [*check(group).summaries.items()]
            for size in len(mixes), 2, 2, 2, 3, 3, 3:
                yield mismatches(dict(summaries[i] for i in rng.permutation(len(summaries))[:size]))


OTHER_CLUSTERS = [(0, 1, 2), (0, 1, 2), (0,), (1,), (2,), (0, 1), (1, 2), (0, 2), (0, 0, 0, 2)]


@pytest.mark.parametrize("n", [40, 100, 400, 3000])
def test_no_alarm_on_random_splits(n):
    assert not any(alarms(n, [(0, 1, 2)] * 5, 8))


@pytest.mark.parametrize("n", [400, 3000])
def test_no_alarm_on_sites_that_hold_other_clusters(n):
    assert not any(alarms(n, OTHER_CLUSTERS, 8))


@pytest.mark.slow
@pytest.mark.parametrize("n", [40, 100])
def test_small_sites_that_hold_other_clusters_seldom_raise_an_alarm(n):
    found = list(alarms(n, OTHER_CLUSTERS, 50))
    assert np.mean([bool(each) for each in found]) < 0.03
    assert np.mean([any(m.clear for m in each) for each in found]) < 0.01


def test_a_site_is_not_like_the_others_just_because_it_is_a_columns_reference():
    def site(weight, age):
        columns = {"weight": norm.ppf(SHARES, 70, 10) * weight, "age": norm.ppf(SHARES, age, 5)}
        return [ColumnSummary(name, 300, 0, 300, tuple(own)) for name, own in columns.items()]

    assert mismatches({"a": site(1, 50), "b": site(2.2, 50)})
    for age in 35, 65:
        assert not mismatches({"a": site(1, 50), "b": site(2.2, age)})


def test_a_fit_stops_on_a_clear_mismatch_unless_it_is_real():
    family, given = Mixed(["ward"], "diag"), sites(0, change=MISTAKES["kPa"])
    with pytest.raises(DmcError, match=r"(?s)'pressure'.*'s1'.*--allow-difference pressure"):
        DistributedMixture(2, family).fit(given)
    fitted = DistributedMixture(2, family, allow_difference="Pressure").fit(given)
    assert not fitted.summary_["findings"]["mismatches"]
    medians = fitted.tables_["checks"].query("column == 'pressure'")["median"]
    np.testing.assert_allclose(medians, [135, 18, 135], rtol=0.1)


def test_a_fit_stops_on_spellings_that_only_the_totals_can_name():
    rng = np.random.default_rng(0)
    frames = [patients(10, rng) for _ in range(40)]
    frames[::2] = [frame.replace("icu", "ICU") for frame in frames[::2]]
    with pytest.raises(DmcError, match="'ward' has both 'ICU' and 'icu'"):
        DistributedMixture(1, Mixed(["ward"], "diag")).fit(frames)


def weights(*quantiles, worth=300):
    """Summaries of sites that are alike in age."""
    age = ColumnSummary("age", 300, 0, worth, tuple(norm.ppf(SHARES, 50, 10)))
    return {
        f"s{i}": [age, ColumnSummary("weight", 300, 0, worth, tuple(own))]
        for i, own in enumerate(quantiles)
    }


def test_the_end_of_a_continuum_of_sites_is_no_mismatch():
    usual = norm.ppf(SHARES, 70, 10)
    assert not mismatches(weights(*np.outer([0.48, 0.8, 1, 1.19], usual)))
    (found,) = mismatches(weights(*np.outer([0.48, 0.97, 1, 1.04], usual)))
    assert found.site == "s0" and found.clear


def test_pounds_get_a_note_where_noise_has_distorted_the_spread():
    (found,) = mismatches(weights(norm.ppf(SHARES, 58, 6), norm.ppf(SHARES, 128, 22), worth=50))
    assert found.kind == "units" and not found.clear
