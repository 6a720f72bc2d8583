import numpy as np
import pytest

from dmc_dask import DistributedMixture, DmcError, Gaussian, Privacy
from dmc_dask.errors import DmcWarning, TooFewRecords
from tests.makers import MAKERS, make_case
from tests.privacy.releasing import OPEN, joined, release


@pytest.mark.parametrize(
    "settings",
    [
        {"min_records": -1},
        {"min_records": 2.5},
        {"min_bits": float("nan")},
        {"epsilon": 0},
        {"epsilon": float("inf")},
        {"epsilon": "1"},
        {"epsilon": 1, "delta": 0},
        {"epsilon": 1, "delta": 1},
        {"epsilon": 1, "budget": 0.5},
        {"epsilon": 1, "min_bits": 3},
        {"epsilon": 1, "bounds": (1, 0)},
        {"epsilon": 1, "bounds": (0, float("inf"))},
        {"epsilon": 1, "bounds": (0, 1, 2)},
        {"epsilon": 1, "bounds": {"a": 3}},
        {"delta": 1e-6},
        {"bounds": (0, 1)},
        {"budget": 3},
    ],
    ids=str,
)
def test_settings_that_promise_nothing_are_refused(settings):
    with pytest.raises(DmcError, match=list(settings)[-1]):
        Privacy(**settings)


def test_each_setting_is_the_stricter_one():
    floor = Privacy(20, 3, epsilon=0.5, delta=1e-8, bounds=(0, 1), budget=2)
    lax = Privacy(0, 99, epsilon=50, delta=0.01, bounds=(5, 6), budget=1000)
    assert lax.at_least(floor) == Privacy.off().at_least(floor) == floor
    strict = Privacy(30, 1, epsilon=0.1, delta=1e-9).at_least(floor)
    assert strict == Privacy(30, 1, epsilon=0.1, delta=1e-9, bounds=(0, 1), budget=2)
    assert Privacy(min_bits=-3).at_least(Privacy(min_bits=0)).min_bits == 0


def test_a_huge_epsilon_is_no_way_round_the_gate():
    lax = Privacy(epsilon=1e6, delta=0.01, bounds=(0, 1))
    assert lax.at_least(Privacy()) == Privacy(epsilon=1, delta=1e-6, bounds=(0, 1))
    with pytest.raises(DmcError, match="min_bits"):
        lax.at_least(Privacy(min_bits=5))


def bits(made, data):
    return -made.model.score(data) / np.log(2)


@pytest.mark.parametrize("name", MAKERS)
def test_min_bits_coarsens_the_model_until_it_holds(name):
    case = make_case(name, 300)
    coarse, fine = (release(case.data, case.family, local=k, privacy=OPEN) for k in (1, 4))
    bound = 0.3 * bits(coarse, case.data) + 0.7 * bits(fine, case.data)
    made = release(case.data, case.family, local=4, privacy=Privacy(min_bits=bound, max_auc=1))
    assert min(made.log_privacy, bits(made, case.data)) >= bound
    assert made.model.n_components < fine.model.n_components


def test_min_bits_takes_the_finest_model_that_has_them():
    """Each halving of sixteen far, equal blobs in a row gives away a bit or so."""
    data = np.random.default_rng(0).normal(size=(3200, 1)) + 40 * (np.arange(3200) % 16)[:, None]

    def components(bound):
        made = release(data, Gaussian(), local=16, privacy=Privacy(min_bits=bound))
        return made.model.n_components

    assert components(0) == 16
    assert 16 > components(7) > components(8.5) > 4


def test_an_outlier_buys_no_bits_and_a_site_that_cannot_meet_the_bound_is_left_out(blobs):
    data, privacy = blobs[0], Privacy(min_bits=12)
    with pytest.raises(TooFewRecords, match="min_bits of 12"):
        release(joined(data, [[1e4, 1e4]]), Gaussian(), privacy=privacy)
    with pytest.warns(DmcWarning, match="site0.*min_bits"):
        fitted = DistributedMixture(2, privacy=privacy, n_virtual=0).fit([data, 100 * data])
    assert [made.site for made in fitted.releases_] == ["site1"]
