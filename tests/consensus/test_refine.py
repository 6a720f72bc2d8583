from itertools import combinations

import numpy as np
import pytest

from dmc_dask.consensus.refine import merge_down, refine
from tests.consensus.samples import noisy, ragged, reference_anmi, reference_nmi


def test_refinement_leaves_no_move_that_raises_anmi(posed):
    labelings = ragged(40)
    problem, members = posed(labelings)
    start = np.arange(len(problem)) % 3
    labels = refine(problem, start)
    reached = reference_anmi(labelings, labels[members])
    assert reached > reference_anmi(labelings, start[members]) + 0.2
    assert set(labels) == {0, 1, 2}
    for pattern in range(len(problem)):
        for step in (1, 2):
            moved = labels.copy()
            moved[pattern] = (moved[pattern] + step) % 3
            assert reference_anmi(labelings, moved[members]) < reached + 1e-3


def test_merging_takes_the_pair_that_costs_least(posed):
    labelings, truth = noisy(600, [0.4, 0.3, 0.2, 0.1], width=12, noise=0.2)
    problem, members = posed(labelings)
    labels = np.empty(len(problem), int)
    labels[members] = truth
    labels[::2][labels[::2] == 0] = 4
    options = [np.where(labels == b, a, labels)[members] for a, b in combinations(range(5), 2)]
    best = max(options, key=lambda option: reference_anmi(labelings, option))
    assert reference_nmi(merge_down(problem, labels, 4)[members], best) == pytest.approx(1)
