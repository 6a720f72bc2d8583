"""Fitting from scratch: survey a sample, try several starts on it, and keep the best."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from dmc_dask.errors import DataError
from dmc_dask.families import Components, Family
from dmc_dask.mixture.em import Fit, over, run_em
from dmc_dask.mixture.model import Model
from dmc_dask.records.blocks import Block
from dmc_dask.records.source import Source

TRIAL_ITERATIONS = 20
TRIAL_TOLERANCE = 1e-3


def sample_size(k: int) -> int:
    """How many records are enough to find k components."""
    return max(10_000, 400 * k)


def survey(
    family: Family, sample: Block, components: Components | None = None
) -> tuple[Model, Block]:
    """The base model of a sample of real records, and its usable records, prepared.

    components: the base's, if the caller has surveyed the sample in its own way.
    """
    components = family.survey(sample) if components is None else components
    base = Model(family, sample.schema, np.ones(1), components)
    sample = base.prepare(sample)
    usable = sample.record_weights() > 0
    if not usable.any():
        raise DataError("No record carries any information to fit.")
    return base, sample if usable.all() else sample[usable]


def start(base: Model, sample: Block, k: int, rng: np.random.Generator) -> Model:
    counts, components = base.family.start(base.components, sample, min(k, len(sample)), rng)
    return Model.of_counts(base.family, base.schema, counts, components)


def trial(model: Model, sample: Block, threads: int = 1, max_iter: int = TRIAL_ITERATIONS) -> Fit:
    """A short EM run, enough to tell good starts from poor ones."""
    return run_em(model, over(Source.of(sample, threads)), max_iter, TRIAL_TOLERANCE)


def best(fits: Iterable[Fit]) -> Fit:
    """The highest score among those that have kept the most components."""
    return max(fits, key=lambda fit: (fit.model.n_components, fit.merit))


def search(
    base: Model, sample: Block, k: int, n_init: int, rng: np.random.Generator, threads: int = 1
) -> Fit:
    """The best trial of n_init starts."""
    sample = base.family.excerpt(sample, k, rng)
    # A lone start is compared with nothing, and more iterations would mostly fit the sample.
    max_iter = TRIAL_ITERATIONS if n_init > 1 else TRIAL_ITERATIONS // 2
    # One component has only one start, unless it has hidden states.
    distinct = rng.spawn(n_init)[: n_init if k > 1 or base.family.sequential else 1]
    starts = (start(base, sample, k, own) for own in distinct)
    return best(trial(model, sample, threads, max_iter) for model in starts)
