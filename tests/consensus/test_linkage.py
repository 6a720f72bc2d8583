import numpy as np
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import squareform
from scipy.stats import entropy

from dmc_dask.consensus.linkage import Tree, _link, co_association, reliability
from tests.consensus.samples import noisy, ragged


def test_reliability_is_the_published_index(posed):
    problem, members = posed(noisy(200, [0.5, 0.3, 0.2], width=4)[0])
    rows = problem.patterns[members]
    bits = [
        np.mean(
            [entropy(np.bincount(column), base=2) for column in rows[(rows == h).any(axis=1)].T]
        )
        for h in range(12)
    ]
    np.testing.assert_allclose(reliability(problem), np.exp(-np.array(bits) / 0.4))


def test_co_association_averages_over_the_labelings_that_label_both(posed):
    problem, _ = posed(ragged(80), np.array([1, 2, 3, 1, 1, 4.0]))
    a, b, weights = problem.patterns[:, None], problem.patterns, problem.inputs.weights
    both = (a >= 0) & (b >= 0)
    expected = ((a == b) & both) @ weights / (both @ weights)
    found = co_association(problem, np.ones(problem.inputs.n_clusters))
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_linkage_of_patterns_is_scipys_of_objects(posed):
    labelings = noisy(150, [0.5, 0.3, 0.2], width=5)[0]
    problem, members = posed(labelings, np.random.default_rng(0).uniform(0.5, 2, 5))
    assert len(problem) < 100
    similarity = co_association(problem, reliability(problem))[np.ix_(members, members)]
    distances = np.where(members == members[:, None], 0, 1 - similarity.astype(float))
    expected = 1 - linkage(squareform(distances, checks=False), "average")[-10:, 2]
    np.testing.assert_allclose(Tree.grow(problem).heights[-10:], expected, atol=1e-6)


def test_linkage_through_many_ties_never_rises(posed):
    problem, _ = posed(np.indices((5, 5, 5)).reshape(3, -1).T)
    pairs, heights = _link(co_association(problem, np.ones(15)), problem.counts.copy())
    last = np.ones(125)
    for (kept, gone), height in zip(pairs, heights, strict=True):
        assert height <= min(last[kept], last[gone]) + 1e-6
        last[kept], last[gone] = height, -1
    assert (last >= 0).sum() == 1
