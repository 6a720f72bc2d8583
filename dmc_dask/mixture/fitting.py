"""A whole fit on one machine."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dmc_dask.families.base import Family
from dmc_dask.mixture.em import Fit, over, run_em
from dmc_dask.mixture.starts import sample_size, search, start, survey
from dmc_dask.records.source import Source

CACHED_CELLS = 1 << 24  # a source up to this size is read once and kept


def fit_source(
    source: Source,
    family: Family,
    k: int,
    rng: np.random.Generator,
    n_init: int = 4,
    max_iter: int = 100,
    tol: float = 1e-3,
    max_cached_cells: float = CACHED_CELLS,
) -> Fit:
    """Compare n_init starts on a sample, then run EM from the best on all the records."""
    source = source.cached(max_cached_cells)
    sample, n_records = source.sample(sample_size(k), rng)
    base, sample = survey(family, sample)
    base = replace(base, components=family.widened(base.components))
    if n_init == 1 and n_records < 4 * len(sample):  # a trial would save nothing
        model = start(base, family.excerpt(sample, k, rng), k, rng)
    else:
        model = search(base, sample, k, n_init, rng, source.threads).model
    prepared = source.through(base.prepare).cached(max_cached_cells)
    return run_em(model, over(prepared), max_iter, tol)
