"""EM under differential privacy, in which each step sees only noisy sums.

It is the same for the sums of one site and for the secure sums of many. Nothing here but
`release_model` holds records, and every decision is made on noisy answers or on public settings.
docs/privacy.md has the argument.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dmc_dask.errors import SiteError, TooFewRecords
from dmc_dask.families.base import Family
from dmc_dask.mixture.model import Model
from dmc_dask.privacy import noise
from dmc_dask.privacy.bounded import bounded_sums
from dmc_dask.privacy.bounded.base import SENSITIVITY
from dmc_dask.privacy.policy import Privacy
from dmc_dask.privacy.release import Release
from dmc_dask.privacy.steps import Kind, PrivateRecords, Step
from dmc_dask.records.schema import Schema

# Each query's share of the privacy loss: early steps have large groups, and so need less.
_PRESENCE = 0.1
_ZOOM = (0.1, 0.1, 0.2, 0.2)
_GROW = (0.5, 0.5, 0.5)
_SETTLE = (1.0, 1.0, 2.0, 3.0)
FEWEST_STEPS = 10  # With fewer rounds, releases that each take all their steps do better.
_NAMES = 0.3  # of the whole loss, where the columns' names must be selected

# A step's total and the deviation of its noise, in units of SENSITIVITY; None if it was voided.
Ask = Callable[[Step], tuple[np.ndarray, float] | None]


@dataclass(frozen=True)
class Plan:
    """Grow one component into `most` by splitting.

    wanted: up to so many, components are split even if the noise on them is considerable.
    rho: what all the steps may lose together. max_steps: any further ones are skipped.
    """

    most: int
    wanted: int
    rho: float
    max_steps: int = 1000

    @property
    def stages(self) -> list[tuple[float, ...]]:
        """Components are split before each but the first and the last."""
        return [_ZOOM, *[_GROW] * (self.most - 1).bit_length(), _SETTLE]

    @property
    def n_steps(self) -> int:
        """That it would take, with the one that finds empty columns."""
        return sum(map(len, self.stages)) + 1

    def losses(self, presence: bool) -> tuple[float, list[np.ndarray]]:
        """The rho of the step that finds empty columns, and of each stage's."""
        shares = np.concatenate(self.stages)
        kept = np.linspace(len(shares) - 1, 0, min(self.max_steps, len(shares)) + 1)[:-1]
        if self.max_steps < len(shares):
            shares *= np.isin(np.arange(len(shares)), kept.round())
        first = _PRESENCE * (presence and self.max_steps >= self.n_steps)
        unit = self.rho * (1 - 1e-9) / (first + shares.sum())  # Rounding must not overspend.
        stages = np.split(shares * unit, np.cumsum([*map(len, self.stages)])[:-1])
        return first * unit, [stage[stage > 0] for stage in stages]


def fit(
    ask: Ask,
    model: Model,
    limits: np.ndarray | None,
    plan: Plan,
    deviation_at: Callable[[float], float],
    rng: np.random.Generator,
) -> tuple[Model, np.ndarray]:
    """From the `first` model to the last, and the noisy count of each of its components.

    deviation_at: the noise that a step of some rho will have.
    """
    bounded = bounded_sums(model.family)
    presence, stages = plan.losses(model.family.allows_missing)
    observed = ask(Step(model, presence, "presence")) if presence else None
    least = bounded.least_count(model, deviation_at(stages[-1][-1]))
    totals, precisions = list[float](), list[float]()
    for stage, losses in enumerate(stages):
        if 0 < stage < len(stages) - 1:
            people = float(np.average(totals, weights=precisions)) if totals else np.inf
            model = _split(model, plan, least / max(people, 1), limits, rng)
        kind: Kind = "drawn" if stage == len(stages) - 1 else "likeliest"
        for rho in losses:
            if (answer := ask(Step(model, float(rho), kind))) is None:
                continue
            sums, deviation = answer[0].reshape(model.n_components, -1), answer[1]
            counts = sums[:, 0] / bounded.count_unit(model)
            error = deviation / bounded.count_unit(model)
            model = bounded.update(model, np.maximum(counts, error), sums, deviation, limits)
            totals.append(counts.sum())
            precisions.append(1 / (len(counts) * error**2))
    if not totals:
        raise SiteError("A site was lost in every round, and the run's epsilon is spent.")

    people = max(1.0, float(np.average(totals, weights=precisions)))
    if len(counts) == model.n_components:  # Those that the noise alone may have made are dropped.
        model = large_enough(model, counts, error)
    if observed:
        held = (observed[0] + 4 * observed[1]) * np.sqrt(len(observed[0]))  # at the most
        model = bounded.without(model, held < min(people / 4, held.max()))
    return model, people * model.weights


def large_enough(model: Model, counts: np.ndarray, least: float) -> Model:
    return model[np.flatnonzero((counts >= least) | (counts == counts.max()))]


def release_model(
    site: str, records: PrivateRecords, family: Family, most: int, wanted: int, policy: Privacy
) -> Release:
    """The fit to one site's sums, to which it adds the whole noise."""
    assert policy.epsilon and policy.delta
    schema, rho = records.schema, noise.allowance(policy.epsilon, policy.delta)
    if not records.public:  # The other half of delta is the chance of naming one person's term.
        rho = noise.allowance(policy.epsilon, policy.delta / 2)
        schema, rho = _common_columns(records, _NAMES * rho, policy.delta / 2), (1 - _NAMES) * rho

    def ask(step: Step) -> tuple[np.ndarray, float]:
        return step.noisy(records, 1) / SENSITIVITY, noise.deviation(step.rho)

    limits = records.limits_of(schema.sorted())
    first = bounded_sums(family).first(schema.sorted(), limits, records.sparse)
    plan, rng = Plan(most, wanted, rho), np.random.default_rng()
    model, counts = fit(ask, first, limits, plan, noise.deviation, rng)
    model = large_enough(model, counts, policy.min_records).conform(schema)
    return Release(site, round(counts.sum()), model, policy, None)


def records_needed(model: Model, policy: Privacy, honest: int = 1, n_sites: int = 1) -> float:
    """About how many records one component needs to stand out from the noise."""
    assert policy.epsilon and policy.delta
    plan = Plan(model.n_components, 1, noise.allowance(policy.epsilon, policy.delta))
    last = plan.losses(True)[1][-1][-1]
    return bounded_sums(model.family).least_count(model, noise.deviation(last, honest, n_sites))


def _common_columns(records: PrivateRecords, rho: float, delta: float) -> Schema:
    """Those in which many people have something but 0 (Gopi et al. 2020, weighted Gaussian)."""
    votes, schema = noise.with_noise(records.votes(), rho, 1) / SENSITIVITY, records.schema
    # Discrete Gaussian noise exceeds z deviations with a chance of at most exp(-z^2 / 2).
    rare = votes <= 1 + noise.deviation(rho) * np.sqrt(2 * np.log(noise.MAX_SUMS / delta))
    if (~rare).sum() < 2:
        raise TooFewRecords(
            "At this epsilon, too few records hold any two columns for them to be named. Make the "
            "columns public, by a study or by --bounds for each, or use a larger epsilon."
        )
    unnamed = {schema.numeric[j] for j in np.flatnonzero(rare)}
    return replace(schema, columns=tuple(name for name in schema.columns if name not in unnamed))


def _split(
    model: Model, plan: Plan, least: float, limits: np.ndarray | None, rng: np.random.Generator
) -> Model:
    """Halve the largest components. least: the weight that stands out from the noise."""
    order, k = model.size_order(), model.n_components
    clear, passable = (int((model.weights >= times * least).sum()) for times in (1, 0.5))
    needed = plan.most - k if plan.wanted == plan.most else min(plan.wanted - k, passable)
    if (n_pairs := min(plan.most - k, k, max(clear, needed))) <= 0:
        return model
    doubled = np.r_[order[:n_pairs], order]
    weights = model.weights[doubled] / np.where(np.arange(len(doubled)) < 2 * n_pairs, 2, 1)
    model = replace(model[doubled], weights=weights)
    return bounded_sums(model.family).parted(model, n_pairs, limits, rng)
