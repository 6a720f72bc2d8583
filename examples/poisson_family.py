"""A family from outside the package: independent Poisson counts, clustered across three sites."""

from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln
from sklearn.metrics import adjusted_rand_score

from dmc_dask import DistributedMixture
from dmc_dask.families import Components, Family, Statistics, Table, axes, kmeans, one_hot

LEAST_RATE = 1e-3


@dataclass(frozen=True, eq=False)
class Rates(Components):
    rates: np.ndarray = axes("component", "column")


@dataclass(frozen=True, eq=False)
class Sums(Statistics):
    sums: np.ndarray = axes("component", "column")


@dataclass(frozen=True)
class Poisson(Family):
    name = "poisson"
    components_type = Rates
    statistics_type = Sums

    def survey(self, sample):
        return Rates(np.maximum(sample.values.mean(axis=0, keepdims=True), LEAST_RATE))

    def start(self, base, sample, k, rng):
        groups = kmeans(np.sqrt(sample.values), sample.record_weights(), k, rng)
        responsibilities = one_hot(groups, groups.max() + 1) * sample.record_weights()
        counts = responsibilities.sum(axis=1)
        return counts, self.maximise(base, counts, self.statistics(base, sample, responsibilities))

    def log_density(self, components, block):
        rates, counts = components.rates, block.values
        constants = rates.sum(axis=1, keepdims=True) + gammaln(counts + 1).sum(axis=1)
        return np.log(rates) @ counts.T - constants

    def statistics(self, components, block, responsibilities):
        return Sums(responsibilities @ block.values)

    def maximise(self, components, counts, statistics):
        return Rates(np.maximum(statistics.sums / counts[:, None], LEAST_RATE))

    def sample(self, components, schema, labels, rng):
        return Table.of_values(rng.poisson(components.rates[labels]).astype(float), schema)

    def n_parameters(self, components):
        return components.rates.size


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    rates = np.array([[1, 12, 3, 6], [9, 2, 3, 14], [4, 4, 18, 1]])
    labels = [rng.choice(held, 400) for held in ([0, 1], [1, 2], [0, 2])]
    sites = [rng.poisson(rates[own]) for own in labels]

    fitted = DistributedMixture(3, Poisson()).fit(sites)
    print("Rates:", *fitted.rates_.round(1), sep="\n")
    agreement = adjusted_rand_score(np.concatenate(labels), fitted.predict(np.vstack(sites)))
    print(f"Agreement with the true clusters (ARI): {agreement:.3f}")
