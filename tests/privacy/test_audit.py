import numpy as np
import pytest
from scipy.stats import multivariate_normal
from sklearn.metrics import roc_auc_score

from dmc_dask import Gaussian, Privacy, audit
from dmc_dask.privacy.audit import _ranks
from tests.makers import MAKERS, make_case
from tests.privacy.releasing import release


def test_the_measure_is_the_geometric_mean_of_one_over_the_density():
    data = make_case("gaussian-full", 20_000).data  # more than one block
    made = release(data, Gaussian(), local=3)
    components = made.model.components
    parts = zip(made.model.weights, components.means, components.covariances, strict=True)
    privacy = 1 / sum(w * multivariate_normal(mean, cov).pdf(data) for w, mean, cov in parts)
    found = audit(made, data, data[:50])
    assert found.log_privacy == pytest.approx(np.log2(privacy).mean())
    assert made.log_privacy == pytest.approx(found.log_privacy, abs=0.1)
    assert [record.row for record in found.most_exposed] == list(np.argsort(privacy)[:5] + 1)
    assert found.most_exposed[0].bits == pytest.approx(np.log2(privacy.min()))


def test_auc_agrees_with_scikit_learn_on_ties():
    members, others = np.random.default_rng(0).integers([[7], [5]], size=(2, 200))
    assert _ranks(members, others).mean() == pytest.approx(
        roc_auc_score(np.repeat([1, 0], 200), np.r_[members, others])
    )


def test_the_test_finds_a_leak_and_no_false_one():
    members, others, third = np.random.default_rng(0).normal(size=(3, 600, 12))
    exact = release(members, Gaussian(), local=12, privacy=Privacy.off())
    assert audit(exact, members, others).membership.auc > 0.75
    assert audit(exact, members).membership.auc > 0.75
    unrelated = audit(exact, third, others).membership
    assert abs(unrelated.plain - 0.5) < 0.05 and abs(unrelated.calibrated - 0.5) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("name", MAKERS)
def test_every_family_is_audited_and_its_default_reveals_little(name):
    case = make_case(name, 600)
    found = audit(release(case.data, case.family), case.data)
    assert found.smallest_group >= 11 and found.most_exposed[0].bits < found.log_privacy
    assert found.membership.auc < (0.8 if name.startswith("vmf-t") else 0.66)


def test_a_site_too_small_to_split_is_not_tested(blobs):
    data = blobs[0][:15]
    assert audit(release(data, Gaussian()), data).membership is None
