"""A whole fit on one machine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dmc_dask.families.base import Family
from dmc_dask.mixture.em import Fit, over, run_em
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.selection import Candidate, Choice, choose
from dmc_dask.mixture.shapes import Compound, Graph, fine_size, shaped
from dmc_dask.mixture.starts import sample_size, search, start, survey
from dmc_dask.records.blocks import Block
from dmc_dask.records.source import Source

CACHED_CELLS = 1 << 24  # a source up to this size is read once and kept
_COMPARED = 6000  # records on which numbers of clusters, and their shapes, are compared


def fit_source(
    source: Source,
    family: Family,
    k: int,
    rng: np.random.Generator,
    n_init: int = 4,
    max_iter: int = 100,
    tol: float = 1e-3,
    max_cached_cells: float = CACHED_CELLS,
    compound: Compound = "auto",
) -> Fit:
    """`fit_and_choose` for a given number of clusters."""
    effort = n_init, max_iter, tol, max_cached_cells
    return fit_and_choose(source, family, range(k, k + 1), rng, *effort, compound)[0]


def fit_and_choose(
    source: Source,
    family: Family,
    allowed: range,
    rng: np.random.Generator,
    n_init: int,
    max_iter: int,
    tol: float,
    max_cached_cells: float,
    compound: Compound,
) -> tuple[Fit, Choice | None]:
    """Compare starts, numbers of clusters and shapes on a sample; then run EM on all records."""
    source, k, choice = source.cached(max_cached_cells), allowed[0], None
    sample, n_records = source.sample(sample_size(k), rng)
    base, sample = survey(family, sample)
    base = replace(base, components=family.widened(base.components))
    few = sample[:: -(-len(sample) // max(_COMPARED, sample_size(k) // 2))]

    if len(allowed) > 1:

        def candidates(counts: Sequence[int], thorough: bool) -> list[Candidate]:
            fits = (
                search(base, few, k, n_init if thorough else 1, rng, source.threads) for k in counts
            )
            return [Candidate.of(fit.model, fit.score) for fit in fits]

        choice = choose(candidates, allowed, len(few), most=max(len(few) // 5, 1))
        model = choice.model
    elif n_init == 1 and n_records < 4 * len(sample):  # a trial would save nothing
        model = start(base, family.excerpt(sample, k, rng), k, rng)
    else:
        model = search(base, sample, k, n_init, rng, source.threads).model
    model = _with_shapes(model, base, few, choice, compound, rng)
    prepared = source.through(base.prepare).cached(max_cached_cells)
    return run_em(model, over(prepared), max_iter, tol), choice


def _with_shapes(
    simple: Model,
    base: Model,
    sample: Block,
    choice: Choice | None,
    compound: Compound,
    rng: np.random.Generator,
) -> Model:
    k = simple.n_components
    if k == 1 or not (
        size := fine_size(base, choice.allowed[0] if choice else k, len(sample), compound)
    ):
        return simple
    graph = Graph(search(base, sample, size, 1, rng).model, len(sample))
    return shaped(simple, graph, compound, choice)
