"""How well members are told from other people by a whole run: its final model, and all its totals.

Each row makes default runs on five random sites of one population, and fits the same people
pooled. A record's score is its log-likelihood, less a reference of one of two kinds:

- its mean under the other runs that it had no part in;
- that after one EM step, from the same model, on other people of the population.

For the transcript, each total of each round gives a model by one EM step, and the scores under all
of those are added; the final model is one of its tests too. Each figure is that of the best test.
Name some rows to run only those.
"""

import sys
from unittest.mock import patch

import numpy as np
from membership import attack, blobs, mixed, table
from sklearn.metrics import roc_auc_score

from dmc_dask import DistributedMixture, Gaussian, Mixture, Tabular
from dmc_dask.mixture.em import m_step, over
from dmc_dask.privacy.totals import Candidates
from dmc_dask.records.convert import as_block
from dmc_dask.records.source import Source

N_RUNS, N_SITES = 10, 5
MOST_TOTALS = 40  # of one run, evenly spread

# The records, the family, a site's size and k
ROWS = {
    "mixed": (lambda: mixed(7500), Tabular(range(15, 25)), 300, 3),
    "kar": (lambda: table("mfeat/kar.csv").to_numpy(), Tabular(), 80, 5),
    "wide": (lambda: blobs(200, n=2500), Tabular(), 100, 3),
    "full": (lambda: blobs(12, n=2500), Gaussian(), 100, 3),
}


def run(sites, family, k, seed):
    """The fit, and all the totals that the coordinator read."""
    totals, read = [], Candidates.read

    def recorded(self, total):
        totals.extend(found := read(self, total))
        return found

    with patch.object(Candidates, "read", recorded):
        return DistributedMixture(k, family, random_state=seed).fit(sites), totals


def scores(steps, tested, others):
    """steps: pairs of a model and its successor on the members. Plain, and less the reference."""
    found = []
    for before, after in steps:
        usual = m_step(
            before, over(Source.of(before.prepare(others.conform(before.schema))))(before)
        )
        own, reference = (
            m.log_likelihood(m.prepare(tested.conform(m.schema))) for m in (after, usual)
        )
        found.append([own, own - reference])
    return np.mean(found, axis=0)


def measure(records, family, n, k):
    rng, size = np.random.default_rng(0), N_SITES * n
    records = rng.permutation(records)
    population, others = records[: 3 * size], as_block(records[3 * size :], family, None)
    tested = as_block(population, family, None)
    members = np.array([rng.permutation(3 * size) < size for _ in range(N_RUNS)])
    found, stated = {"pooled": [], "final": [], "transcript": []}, []
    for seed, own in enumerate(members):
        fitted, totals = run(np.split(population[own], N_SITES), family, k, seed)
        pooled = Mixture(k, family, random_state=seed).fit(population[own]).model_
        spread = totals[:: -(-len(totals) // MOST_TOTALS)]
        found["pooled"].append(scores([(pooled, pooled)], tested, others))
        found["final"].append(scores([(fitted.model_, fitted.model_)], tested, others))
        steps = [(each.model, each.step(least=11)) for each in spread]
        found["transcript"].append(scores(steps, tested, others))
        stated.append(fitted.summary_["membership"]["auc"])
    best = {}
    for name, each in found.items():
        plain, stepped = np.swapaxes(each, 0, 1)
        tests = [
            [roc_auc_score(own, score), (score[own] > np.quantile(score[~own], 0.99)).mean()]
            for own, score in zip(members, stepped, strict=True)
        ]
        best[name] = np.maximum(attack(plain, members), np.mean(tests, axis=0))
    best["transcript"] = np.maximum(best["transcript"], best["final"])
    said = (f"{name} {auc:.3f} / {share:.1%}" for name, (auc, share) in best.items())
    return "   ".join([f"stated {np.mean(stated):.3f}", *said])


if __name__ == "__main__":
    for name in [name for name in ROWS if name in sys.argv] or ROWS:
        make, family, n, k = ROWS[name]
        print(f"{name:6} {N_SITES} x {n:3}   {measure(make(), family, n, k)}", flush=True)
