"""Tables with slots, as thousands of clusters need them, against full ones and scikit-learn."""

import numpy as np
import pytest
from sklearn.metrics.cluster import contingency_matrix

from dmc_dask.consensus import contingency, votes
from dmc_dask.consensus.refine import merge_down, refine
from tests.consensus.samples import noisy


@pytest.fixture
def problem(posed):
    """Fine labelings with gaps, whose rows get slots, and a coarse one, whose rows are full."""
    labelings, truth = noisy(900, [1 / 150] * 150, width=6)
    labelings[np.random.default_rng(0).random(labelings.shape) < 0.1] = -1
    return posed(np.column_stack([labelings, truth % 4]))[0]


def with_slots(monkeypatch):
    for module in contingency, votes:
        monkeypatch.setattr(module, "DENSE_CELLS", 0)


def test_counts_are_scikit_learns(problem, monkeypatch):
    with_slots(monkeypatch)
    labels = np.arange(len(problem)) % 160
    table, (i, q) = problem.table(labels), np.nonzero(problem.patterns >= 0)
    lengths, copies = np.diff(table.indptr), problem.counts[i].astype(int)
    assert (lengths == 160).sum() == 4
    expected = contingency_matrix(problem.patterns[i, q].repeat(copies), labels[i].repeat(copies))
    np.testing.assert_array_equal(table.toarray(), expected)


@pytest.mark.parametrize(
    "step",
    [
        refine,
        lambda problem, labels: merge_down(problem, labels, 100),
        lambda problem, labels: votes.completed(problem, np.where(labels % 3, labels, -1)),
    ],
)
def test_slots_give_the_answer_of_full_rows(problem, monkeypatch, step):
    labels = np.random.default_rng(1).integers(160, size=len(problem))
    expected = step(problem, labels)
    with_slots(monkeypatch)
    np.testing.assert_array_equal(step(problem, labels), expected)
