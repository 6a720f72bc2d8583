"""Sequence clusters over time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from dmc_dask.families.hmm.lengths import typical
from dmc_dask.mixture.model import Model
from dmc_dask.report.plots import COLOURS, Axis, Figure, Plot, colour

if TYPE_CHECKING:
    from pandas import DataFrame

_MAX_CLUSTERS = 20  # the largest
_MAX_COLUMNS, _MAX_STEPS = 12, 200


def state_figures(states: DataFrame) -> Iterator[Figure]:
    """For each cluster, the share in each state at each step, stacked as TraMineR's seqdplot."""
    states = states[states["share"].notna() & (states["cluster"] < _MAX_CLUSTERS)]
    totals = states.groupby("state", sort=False)["share"].sum()
    # The last colour is the grey, which stands for the rarer states where there are too many.
    common = totals.nlargest(len(COLOURS) - (len(totals) > len(COLOURS))).index
    names = [state for state in totals.index if state in common]
    x = Axis.of("Step", [states["step"].min() - 0.5, states["step"].max() + 0.5], exact=True)
    y = Axis.of("Share in each state", [0, 1], shares=True, exact=True)
    for j, own in states.groupby("cluster"):
        shares = own.pivot(index="step", columns="state", values="share")
        stack = shares.reindex(columns=names).fillna(0).to_numpy().cumsum(axis=1)
        stack = np.column_stack([np.zeros(len(stack)), stack, np.ones(len(stack))]).clip(0, 1)
        drawn, steps = Plot(x, y, f"Cluster {j}", height=130), shares.index.to_numpy(float)
        edges = np.r_[steps[0] - 0.5, (steps[1:] + steps[:-1]) / 2, steps[-1] + 0.5].repeat(2)[1:-1]
        keys = [(state, colour(i)) for i, state in enumerate(names)]
        keys += [("other, or too few to show", "#d5d8de")] * bool((stack[:, -2] < 0.99).any())
        for i, (state, paint) in enumerate(keys):
            low, high = stack[:, i].repeat(2), stack[:, i + 1].repeat(2)
            drawn.band(edges, low, high, tip=state, fill=paint)
        drawn.legend(keys)
        yield drawn


def mean_figures(model: Model) -> Iterator[Figure]:
    """For sequences of numbers, a column's expected value at each step of a typical length."""
    chains: Any = model.components
    levels = np.einsum("ksm,ksmd->ksd", chains.mixing, chains.filled[0][..., :_MAX_COLUMNS])
    lengths = model.by_cluster(model.weights * typical(chains.lengths)) / model.cluster_weights
    lengths = np.rint(lengths[: len(COLOURS)]).clip(2, _MAX_STEPS).astype(int)
    chances, means = chains.starts * model.weights[:, None], []
    for _ in range(lengths.max()):
        means.append(model.by_cluster(np.einsum("ks,ksd->kd", chances, levels)))
        chances = np.einsum("ks,kst->kt", chances, chains.transitions)
    by_column = (np.array(means) / model.cluster_weights[:, None]).T
    for name, values in zip(model.schema.numeric, by_column, strict=False):
        lines = [line[:length] for line, length in zip(values, lengths, strict=False)]
        drawn = Plot(
            Axis.of("Step", [1, lengths.max()]), Axis.of(name, np.concatenate(lines)), height=130
        )
        for j, line in enumerate(lines):
            drawn.line(range(1, len(line) + 1), line, colour(j))
            drawn.badge(*drawn.at(len(line), line[-1]), j)
        yield drawn
