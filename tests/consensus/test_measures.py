import numpy as np
import pytest

from dmc_dask.consensus.measures import anmi, nmi
from dmc_dask.errors import DmcError
from tests.consensus.samples import ragged, reference_anmi, reference_nmi


def test_nmi_is_geometric_and_skips_missing_labels():
    labelings = ragged(300)
    a, b = labelings[:, 1], labelings[:, 5]
    assert nmi(a, b) == pytest.approx(reference_nmi(a, b))
    assert nmi(["x", "x", None, "y"], [2.5, 2.5, 1, 7]) == pytest.approx(1)
    assert nmi(np.ma.masked_array([0, 0, 0, 1], [0, 0, 1, 0]), [0, 0, 1, 1]) == pytest.approx(1)


def test_anmi_weights_labelings_by_their_objects():
    labelings, weights = ragged(300), np.array([1, 2, 0, 1, 5, 0.5])
    labels = ragged(300, seed=1)[:, 0]
    assert anmi(labelings, labels) == pytest.approx(reference_anmi(labelings, labels))
    assert anmi(labelings, labels, weights) == pytest.approx(
        reference_anmi(labelings, labels, weights)
    )


def test_a_single_cluster_agrees_only_with_another():
    assert nmi([1, 1, 1], [0, 0, 0]) == 1
    assert nmi([1, 1, 1], [0, 0, 1]) == 0


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [([0, 1], [0, 1, 1], "3 labels for 2"), ([0, -1], [-1, 0], "nothing to compare")],
)
def test_refusals(a, b, message):
    with pytest.raises(DmcError, match=message):
        nmi(a, b)
