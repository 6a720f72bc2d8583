"""The noise on a release: each component is fitted to a few virtual records of its group.

Those are drawn from the group's exact fit, which never leaves. The fewer they are, the more noise
there is; `Ladder.draws` sets their number. The result is a valid model at any strength of noise.
"""

from __future__ import annotations

from dataclasses import fields, replace
from typing import Any

import numpy as np

from dmc_dask.families import Components, one_hot
from dmc_dask.families.gaussian.starts import column_moments
from dmc_dask.families.hmm.parameters import Chains, NormalChains, divide
from dmc_dask.families.vmf.parameters import VmfComponents
from dmc_dask.families.vmf.rows import cells, with_cells
from dmc_dask.mixture.em import Totals, m_step, tally
from dmc_dask.mixture.model import Model
from dmc_dask.privacy.precision import Ladder
from dmc_dask.records.blocks import Block, SparseRows, Table

_PRIOR = 0.25  # holders that the commonest level or state lends to each group, and others pro rata
_EQUAL = 1e9  # concentration per column that only equal directions reach
_LENGTH_HOLDERS = 5
_COMPARED = 50  # virtual sequences, which give a variance to within a fifth
_POOLED_TERMS = 50  # the mean of fewer would tell too much of each
_CLEAR = 2.5  # deviations of noise from which a term is released; one in 160 passes by chance
_TERM_NOISE = np.geomspace(0.125, 16, 29)  # from a term's usual cell in a document, upwards


def noisy_fit(
    ladder: Ladder, members: Block, groups: np.ndarray, sizes: np.ndarray, rng: np.random.Generator
) -> Model:
    """A component for each group. sizes: the groups' people."""
    base, allowed = ladder.base, ladder.draws(sizes)
    if base.family.has_terms(base.components):
        return _noisy_terms(base, members, groups, sizes * ladder.leak, rng)
    rungs = (allowed > 0).argmax(axis=0)
    draws = allowed[rungs, np.arange(len(sizes))].astype(np.intp)
    exact = _smoothed(ladder.fit(members, groups, rungs), members, groups)
    if isinstance(own := exact.components, VmfComponents):
        # Equal directions have no spread, and unlike numbers no variance floor to draw noise from.
        equal = own.concentrations > _EQUAL * own.n_columns
        loosened = np.where(equal, 50 * own.n_columns, own.concentrations)
        exact = replace(exact, components=replace(own, concentrations=loosened))
    if isinstance(own, Chains):
        lengths = np.array([coarsened(each) for each in own.lengths * sizes[:, None]])
        exact = replace(exact, components=replace(own, lengths=lengths / sizes[:, None]))
    labels = np.arange(len(sizes)).repeat(draws)
    virtual = base.family.sample(exact.components, base.schema, labels, rng)
    noisy = _smoothed(ladder.fit(virtual, labels, rungs), virtual, labels)
    if isinstance(own := noisy.components, NormalChains):
        # A person's steps share a level. Virtual steps do not, so their noise would average out.
        excess = _excess_variances(exact, members, groups, rng)[:, None, None]
        errors = rng.normal(size=(2, *own.means.shape)) / np.sqrt(draws)[:, None, None, None]
        shares = np.minimum(divide(excess, own.filled[1]), 1)
        variances = np.maximum(own.variances * np.exp(2**0.5 * shares * errors[1]), own.floor)
        means = own.means + np.sqrt(shares * own.filled[1]) * errors[0]
        noisy = replace(noisy, components=replace(own, means=means, variances=variances))
    return noisy


def _excess_variances(
    exact: Model, members: Any, groups: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """(groups, columns): how much more real sequences differ in their means than virtual ones."""
    labels = np.arange(exact.n_components).repeat(np.minimum(np.bincount(groups), _COMPARED))
    drawn = exact.family.sample(exact.components, exact.schema, labels, rng)
    variances = []
    for block, own in (members, groups), (drawn, labels):
        values, starts = block.steps.values, block.offsets[:-1]
        counts = np.add.reduceat(~np.isnan(values), starts, dtype=float)
        means = np.add.reduceat(np.nan_to_num(values), starts) / np.where(counts, counts, np.nan)
        variances.append(column_moments(Table.of_values(means), own, exact.n_components)[1])
    return np.fmax(variances[0] - variances[1], 0)


def coarsened(histogram: np.ndarray) -> np.ndarray:
    """Join neighbouring bins of lengths until each run has several holders, at the run's median."""
    joined, below, done = np.zeros(len(histogram)), np.cumsum(histogram), 0.0
    for upto in below:
        left = below[-1] - upto
        if (upto - done >= _LENGTH_HOLDERS and left >= _LENGTH_HOLDERS) or left == 0:
            joined[np.searchsorted(below, (done + upto) / 2)] += upto - done
            done = upto
    return joined


def _smoothed(model: Model, block: Block, groups: np.ndarray) -> Model:
    """With a prior on levels and transitions, so that a virtual record may hold any by chance."""
    counted = {
        f.name: f.metadata["axes"][-1]
        for f in fields(model.family.statistics_type)
        if f.metadata["axes"][-1] in ("slot", "state")
    }
    if not (counted and (model.schema.slots or model.family.sequential)):
        return model
    totals, arrays = tally(model, block, one_hot(groups, model.n_components)), {}
    for name in counted:
        array = getattr(totals.statistics, name)
        overall = array.sum(axis=tuple(range(array.ndim - 1)))
        arrays[name] = array + _PRIOR * overall / overall.max(initial=1e-300)
    # The other parameters stay as they are, since they may be those of a lower rung.
    moved = m_step(model, replace(totals, statistics=replace(totals.statistics, **arrays)))
    changed = {
        f.name: getattr(moved.components, f.name)
        for f in fields(moved.components)
        if f.metadata["axes"][-1:] in (("slot",), ("state",))
    }
    return replace(model, components=replace(model.components, **changed))


def _noisy_terms(
    base: Model, members: Block, groups: np.ndarray, leaks: np.ndarray, rng: np.random.Generator
) -> Model:
    """A virtual document holds a trace of every term, so terms get their noise one by one.

    Only the sums that stand clear of it are kept. leaks: what a group's members may leak in all.
    """
    from scipy.special import ndtr  # Few commands need it, and it is slow to import.

    assert isinstance(members, Table | SparseRows)
    model, responsibilities = base[np.zeros(len(leaks), np.intp)], one_hot(groups, len(leaks))
    totals = tally(model, members, responsibilities)
    squared = tally(model, with_cells(members, cells(members) ** 2), responsibilities)
    ((name, sums),), ((_, squares),) = totals.statistics.items(), squared.statistics.items()
    held, noisy = np.flatnonzero(squares.any(axis=0)), np.zeros(sums.shape)
    for j, (own, variances) in enumerate(zip(sums[:, held], squares[:, held], strict=True)):
        for scale in _TERM_NOISE:
            # A term leaks as one parameter would, times the information in its censored value.
            errors = np.sqrt(variances + scale**2)
            z = np.minimum((_CLEAR * scale - np.abs(own)) / errors, _CLEAR).clip(-6)
            density = np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)
            told = ndtr(-z) + z * density + density**2 / ndtr(z)
            if told @ (variances / (variances + errors**2)) <= leaks[j]:
                break
        drawn = rng.normal(own, errors)
        drawn *= np.abs(drawn) > _CLEAR * scale
        noisy[j, held] = drawn / max(1, np.linalg.norm(drawn) / (0.9 * totals.counts[j]))
    return m_step(model, Totals(totals.counts, 0.0, replace(totals.statistics, **{name: noisy})))


def noisy_base(base: Components, rng: np.random.Generator) -> Components:
    """With noise on the shared arrays that measure the records: variance floors and tf-idf."""
    arrays = {
        name: np.minimum(array * rng.lognormal(-0.03, 0.25, array.shape), most)
        for name, array in base.items()
        if (most := {"floor": np.inf, "frequencies": 1}.get(name))
    }
    return replace(base, **arrays)


def without_rare_frequencies(base: VmfComponents, rare: np.ndarray) -> VmfComponents:
    """Rare terms all get their mean frequency, by way of the smoothing, so that none shows."""
    mean = base.frequencies[rare].sum() / max(rare.sum(), _POOLED_TERMS)
    frequencies = np.maximum(base.frequencies - mean, 0) * ~rare
    return replace(base, frequencies=frequencies, smoothing=np.asarray(base.smoothing + mean))


def without(components: Components, absent: dict[str, np.ndarray]) -> Components:
    """absent: for the axes "column" and "slot", where each component is to say nothing."""
    arrays = dict(components.items())
    for f in fields(components):
        names = [name.rstrip("?") for name in f.metadata["axes"][: arrays[f.name].ndim]]
        for axis, name in enumerate(names):
            if (
                name in absent
                and absent[name].any()
                and (names[0] == "component" or name == "column")
            ):
                own = names[0] == "component"
                others = [i for i in range(len(names)) if i != axis and not (own and i == 0)]
                mask = np.expand_dims(absent[name] if own else absent[name].all(axis=0), others)
                arrays[f.name] = np.where(mask, f.metadata["absent"], arrays[f.name])
    return replace(components, **arrays)
