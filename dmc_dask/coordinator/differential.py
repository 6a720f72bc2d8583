"""A differentially private fit to all the sites' records, through the secure sums."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dmc_dask.coordinator.refit import Report
from dmc_dask.coordinator.rounds import NO_ROUNDS
from dmc_dask.coordinator.settings import Settings, or_none
from dmc_dask.coordinator.sites import Site
from dmc_dask.coordinator.sums import Sums
from dmc_dask.kernels.seeds import generator
from dmc_dask.mixture.outlines import listed
from dmc_dask.privacy import differential, noise
from dmc_dask.privacy.bounded import bounded_sums
from dmc_dask.privacy.local import finest
from dmc_dask.privacy.policy import Privacy
from dmc_dask.privacy.roster import Member, Roster
from dmc_dask.privacy.steps import Step
from dmc_dask.protocol.messages import Answer, ReleaseAnswer
from dmc_dask.protocol.sums import Introduction, PrivateQuery
from dmc_dask.records.schema import Schema, positions


def why_apart(
    answers: Mapping[str, Answer], sites: Sequence[Site], settings: Settings
) -> tuple[dict[str, Introduction], str]:
    """The sites that offer to share their noise, and why they cannot; "" if they can."""
    joined = {s: getattr(answer, "introduction", None) for s, answer in answers.items()}
    waiting = {s: each for s, each in joined.items() if each and each.terms}
    rounds = [each.max_rounds for each in waiting.values()]
    if others := [name for name in answers if name not in waiting]:
        reason = f"Site {others[0]!r} has no epsilon"
        if _has_private_release(answers[others[0]]):
            reason = f"Site {others[0]!r} has many columns, which no study or --bounds lists"
    elif any(site.weight for site in sites):
        reason = "A site's weight needs its size, which the sums would hide"
    elif min(*rounds, or_none(settings.rounds) or rounds[0]) < differential.FEWEST_STEPS:
        reason = f"That takes {differential.FEWEST_STEPS} rounds or more, for no further epsilon"
    else:
        reason = ""
    return waiting, reason


def apart_note(answers: Mapping[str, Answer], reason: str) -> list[str]:
    private = [name for name, answer in answers.items() if _has_private_release(answer)]
    if not private:
        return []
    others = " The gate alone protects the other sites." * (len(private) < len(answers))
    return [
        f"The model rests on releases, and those of {listed(private)} are differentially private, "
        f"each with the whole noise.{others} The sites could not share the noise. {reason}."
    ]


def _has_private_release(answer: Answer) -> bool:
    return bool(
        isinstance(answer, ReleaseAnswer) and answer.release and answer.release.privacy.epsilon
    )


class PrivateSums(Sums):
    """Sums of sites that all have an epsilon. The least of those sets the noise."""

    def fit(self, columns: Schema, settings: Settings) -> Report:
        """A fine model of all the records, as one site would release it, and their noisy count."""
        terms = [each.terms for each in self.introductions.values() if each.terms]
        self.policy = Privacy(
            epsilon=min(each.epsilon for each in terms), delta=min(each.delta for each in terms)
        )
        counts = settings.local_counts(len(self._sites))
        most, wanted = finest(settings.k_in_view, max(filter(None, counts), default=None))
        steps = min(or_none(settings.rounds) or self.allowed, self.allowed)
        self.plan = differential.Plan(most, wanted, min(each.rho for each in terms), steps)
        limits, rng = self._limits(columns), generator(settings.seed, "private")
        self.bounds = {} if limits is None else dict(zip(columns.numeric, limits.T, strict=True))
        first = bounded_sums(settings.local_family).first(columns, limits, terms[0].sparse)
        model, sizes = differential.fit(self._step, first, limits, self.plan, self._deviation, rng)
        self.people = round(sizes.sum())
        self.needed = differential.records_needed(
            model, self.policy, self.honest, len(self.roster.members)
        )
        model = differential.large_enough(model, sizes, self.roster.min_records)
        return Report(model, self.people, self.people)

    @property
    def allowed(self) -> int:
        return min(each.max_rounds for each in self.introductions.values()) - self._asked

    @property
    def honest(self) -> int:
        listed = max(each.terms.listed for each in self.introductions.values() if each.terms)
        return noise.honest_sites(len(self.roster.members), listed)

    def summary(self) -> dict[str, Any]:
        """Its part of the run's summary. No site's size is known."""
        sites = self.roster.places
        rounds: dict[str, Any] = {
            "exchanges": self.exchanges,
            "sites": len(sites),
            "masked": bool(self.roster.keys),
        }
        rounds |= {"epsilon": self.policy.epsilon, "delta": self.policy.delta}
        return {
            "rounds": NO_ROUNDS | rounds | {"honest_sites": self.honest},
            "small_sites": {
                s: {"records": None, "bytes_sent": self.bytes_sent} for s in sorted(sites)
            },
        }

    def cautions(self) -> list[str]:
        notes = []
        if self.people < self.needed:
            notes.append(
                f"The model is mostly noise: at this epsilon, each cluster needs about "
                f"{self.needed:,.0f} people. Use a larger epsilon or fewer columns."
            )
        if self.plan.max_steps < self.plan.n_steps - 1:
            notes.append(
                f"The private fit had {self.plan.max_steps} of the {self.plan.n_steps} rounds that "
                "it needs. More cost no further epsilon: raise --rounds or --max-rounds."
            )
        return notes

    def _step(self, step: Step) -> tuple[np.ndarray, float] | None:
        """A voided sum has cost the sites that answered its share, so it is not asked again."""
        request = self._request(
            [PrivateQuery(model=step.model, rho=step.rho, kind=step.kind, honest=self.honest)]
        )
        if (parts := self._answers(f"Round {self._asked + 1}", request)) is None:
            self.roster = self._roster()
            return None
        return self._totals(request, parts)[0], self._deviation(step.rho)

    def _deviation(self, rho: float) -> float:
        return noise.deviation(rho, self.honest, len(self.roster.members))

    def _limits(self, columns: Schema) -> np.ndarray | None:
        """The widest of the sites' public ranges."""
        ends = np.full((2, len(columns.numeric)), np.nan)
        for each in self.introductions.values():
            if not (each.terms and each.columns) or each.terms.limits is None:
                return None
            own = each.columns if each.columns.named else each.columns.named_like(columns)
            at = positions(own.numeric, columns.numeric)
            low, high = np.reshape(each.terms.limits, (-1, 2)).T
            ends[:, at] = np.fmin(ends[0, at], low), np.fmax(ends[1, at], high)
        return ends

    def _roster(self) -> Roster:
        present = {s: i for s, i in self.introductions.items() if s not in self.quorum.missing}
        members = tuple(Member(name, 0, 0, each.key) for name, each in present.items())
        return Roster(members, max(each.min_records for each in present.values()))
