"""Hidden Markov mixtures: speed beside other libraries, and quality in one round.

    OPENBLAS_NUM_THREADS=1 taskset -c 0 python benchmarks/hmm.py speed across_sites
    DMC_DATA=... python benchmarks/hmm.py synthetic vowels genes

dynamax and pomegranate take part where they are installed.
"""

import logging
import sys
import time
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import numpy as np
import pandas as pd
from pooled import fit as fit_pooled
from pooled import stacked
from sklearn.metrics import normalized_mutual_info_score as nmi
from timing import data_folder, seconds, seconds_per_iteration

from dmc_dask import CategoricalHMM, DistributedMixture, GaussianHMM, Mixture
from dmc_dask.families.hmm import to_hmmlearn
from dmc_dask.families.hmm.lengths import N_BINS, bins
from dmc_dask.families.hmm.parameters import NormalChains, SymbolChains
from dmc_dask.mixture.model import Model
from dmc_dask.records.schema import Schema
from dmc_dask.simulation.splits import dirichlet, even


def random_truth(family, k, rng, n_symbols=4, channels=4):
    """A mixture of k random models, with flat Dirichlet rows and unit-normal means."""

    def rows(*shape):
        return rng.dirichlet(np.ones(shape[-1]), (k, *shape[:-1]))

    n = family.n_states
    chain = rows(n), rows(n, n), np.eye(N_BINS)[[0] * k]
    if isinstance(family, CategoricalHMM):
        schema = Schema(("x0",), {"x0": tuple(map(str, range(n_symbols)))}, named=False)
        emissions = np.pad(rows(n, n_symbols), [(0, 0), (0, 0), (0, 1)])
        return Model(family, schema, np.full(k, 1 / k), SymbolChains(*chain, emissions))
    shape, zeros = (k, n, family.n_mix, channels), np.zeros(channels)
    normals = rng.normal(size=shape), rng.uniform(0.1, 0.5, shape), zeros, zeros
    components = NormalChains(*chain, rows(n, family.n_mix), *normals)
    return Model(family, Schema.positional(channels), np.full(k, 1 / k), components)


def draw(truth, lengths, rng):
    """Sequences of exactly these lengths. One longer than a model ever draws repeats itself."""
    long_enough = np.eye(N_BINS)[[min(bins(max(lengths)) + 1, N_BINS - 1)] * truth.n_components]
    truth = replace(truth, components=replace(truth.components, lengths=long_enough))
    sequences = truth.draw(len(lengths), rng)[0].to_data()
    return [own[np.arange(n) % len(own)] for own, n in zip(sequences, lengths, strict=True)]


def ours(family, sequences, k=1):
    def fit(n):
        Mixture(k, family, n_init=1, max_iter=n, tol=0).fit(sequences)

    return seconds_per_iteration(fit, many=62 if k == 1 else 22)


def with_hmmlearn(model, sequences):
    model.implementation = "scaling"

    def fit(n):
        model.n_iter = model.monitor_.n_iter = n
        model.monitor_.tol = -np.inf
        model.fit(*stacked(sequences))

    return seconds_per_iteration(fit, few=1, many=3, repeats=2)


def with_dynamax(family, sequences):
    import jax
    from dynamax.hidden_markov_model import CategoricalHMM

    model = CategoricalHMM(family.n_states, 1, int(np.max(sequences)) + 1)
    parameters, properties = model.initialize(jax.random.PRNGKey(0))
    emissions = jax.numpy.array(sequences)[:, :, None]

    @jax.jit
    def step(parameters, emissions):
        statistics, _ = jax.vmap(lambda one: model.e_step(parameters, one))(emissions)
        return model.m_step(parameters, properties, statistics, (None,) * 3)[0]

    return seconds(lambda: jax.block_until_ready(step(parameters, emissions)), repeats=6)


def with_pomegranate(family, sequences):
    import torch
    from pomegranate.distributions import Categorical
    from pomegranate.hmm import DenseHMM

    torch.set_num_threads(1)
    rng, symbols = np.random.default_rng(0), torch.tensor(np.array(sequences))[:, :, None]
    rows = rng.dirichlet(np.ones(int(symbols.max()) + 1), (family.n_states, 1)).astype("float32")

    model = DenseHMM([Categorical(row) for row in rows], max_iter=1).fit(symbols)
    return seconds(lambda: (model.summarize(symbols), model.from_summaries()), repeats=5)


def race(family, lengths, **shape):
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    rng = np.random.default_rng(0)
    sequences = draw(random_truth(family, 5, rng, **shape), lengths, rng)
    fitted = Mixture(1, family, n_init=1, max_iter=1).fit(sequences)
    (peer,) = to_hmmlearn(fitted)
    error = abs(fitted.score_samples(sequences).sum() / peer.score(*stacked(sequences)) - 1)
    n_drawn = sum(map(len, fitted.sample(2000)[0]))
    per_step = seconds(lambda: fitted.sample(2000)) / n_drawn
    drawing = seconds(lambda: peer.sample(2000)) / 2000 / per_step

    one, peers = ours(family, sequences), {"hmmlearn": with_hmmlearn(peer, sequences)}
    if isinstance(family, CategoricalHMM) and len(set(lengths)) == 1:
        others = {"dynamax": with_dynamax, "pomegranate": with_pomegranate}
        peers |= {name: run(family, sequences) for name, run in others.items() if find_spec(name)}
    size = f"{len(lengths):,} sequences of {min(lengths)} to {max(lengths):,} steps"
    print(f"{family}, {shape}, {size}: {one * 1e3:.2f} ms per iteration")
    for name, taken in peers.items():
        print(f"  {name}: {taken * 1e3:.0f} ms, {taken / one:.1f} times as long")
    print(f"  a mixture of 5 costs {ours(family, sequences, 5) / one:.1f} single models")
    print(f"  likelihood off by {error:.0e}; sampling {drawing:.0f} times as fast as hmmlearn")


def speed():
    race(CategoricalHMM(5), [30] * 6400, n_symbols=4)
    race(CategoricalHMM(16), np.random.default_rng(0).integers(20, 2001, 200), n_symbols=16)
    race(GaussianHMM(5), [30] * 2000, channels=4)
    race(GaussianHMM(5), [500] * 200, channels=12)
    race(GaussianHMM(5, n_mix=4), [30] * 600, channels=4)


def across_sites(n=2000, k=4):
    """The default fit on four sites, beside hmmlearn on the pooled sequences at our tolerance."""
    for family in CategoricalHMM(4), GaussianHMM(4):
        rng = np.random.default_rng(0)
        truth = random_truth(family, k, rng)
        sequences, fresh = draw(truth, rng.integers(10, 90, n), rng), draw(truth, [50] * 2000, rng)
        fitted, sites = DistributedMixture(k, family), [sequences[i::4] for i in range(4)]
        taken, began = seconds(partial(fitted.fit, sites), 2), time.perf_counter()
        peer = fit_pooled(family.name, sequences, k, family.n_states)
        theirs = time.perf_counter() - began
        scores = [fitted.score(fresh), peer.score(*stacked(fresh)) / len(fresh)]
        print(f"{family}: {taken:.2f} s, hmmlearn {theirs:.2f} s, {theirs / taken:.1f}x")
        print(
            "  KL from the truth: {:.3f}, hmmlearn {:.3f}".format(
                *truth.score(fresh) - np.array(scores)
            )
        )


def synthetic(trials=10):
    """Table 1 of Merugu and Ghosh: five clusters of five states, and 30 steps."""
    print("KL from the truth: global, best released local, best site fitting alone")
    for family, n, n_sites in [(CategoricalHMM(5), 1000, 5), (GaussianHMM(5, 4), 600, 3)]:
        results = []
        for seed in range(trials):
            rng = np.random.default_rng(seed)
            truth = random_truth(family, 5, rng)
            sequences, fresh = draw(truth, [30] * n, rng), draw(truth, [30] * 3000, rng)
            sites = [sequences[i::n_sites] for i in range(n_sites)]
            fitted = DistributedMixture(5, family, rounds=0, random_state=seed).fit(sites)
            scores = [
                fitted.score(fresh),
                max(release.model.score(fresh) for release in fitted.releases_),
                max(Mixture(5, family).fit(site).score(fresh) for site in sites),
            ]
            results.append(truth.score(fresh) - np.array(scores))
        results = np.array(results)
        wins = (results[:, :1] < results[:, 1:]).sum(axis=0)
        print(f"  {family}: {results.mean(axis=0).round(2)}; global wins {wins} of {trials}")


def compare(family, k, sequences, labels, n_sites, seeds):
    """NMI pooled, in one round, and of the average site's model; split evenly and unevenly."""
    rows = []
    for seed in range(seeds):
        rng, began = np.random.default_rng(seed), time.perf_counter()
        pooled = Mixture(k, family, random_state=seed).fit(sequences)
        row = {"pooled": nmi(labels, pooled.predict(sequences))}
        row["pooled seconds"] = time.perf_counter() - began
        splits = {"even": even(labels, rng, n_sites), "Dirichlet": dirichlet(labels, rng, n_sites)}
        for name, owners in splits.items():
            sites = [[sequences[i] for i in np.flatnonzero(owners == s)] for s in np.unique(owners)]
            began = time.perf_counter()
            fitted = DistributedMixture(k, family, rounds=0, random_state=seed).fit(sites)
            row[f"{name} seconds"] = time.perf_counter() - began
            row[name] = nmi(labels, fitted.predict(sequences))
            local = [nmi(labels, release.model.predict(sequences)) for release in fitted.releases_]
            row[f"{name}, average site"] = np.mean(local)
        rows.append(row)
    print(pd.DataFrame(rows).agg(["mean", "min"]).T.round(3))


def read_vowels():
    table = pd.read_csv(data_folder() / "japanese_vowels" / "japanese_vowels.csv")
    grouped = table.groupby("sequence")
    sequences = [steps.filter(regex=r"^x\d").to_numpy() for _, steps in grouped]
    return sequences, grouped["label"].first().to_numpy()


def vowels(seeds=3):
    print("japanese_vowels, NMI")
    compare(GaussianHMM(), 9, *read_vowels(), 3, seeds)


def genes():
    table = pd.read_csv(data_folder() / "gene_families" / "gene_families.csv")
    sequences = list(table["symbols"])
    for estimator, data in [
        (DistributedMixture, [sequences[i::5] for i in range(5)]),
        (Mixture, sequences),
    ]:
        began = time.perf_counter()
        fitted = estimator(7, CategoricalHMM()).fit(data)
        taken, found = time.perf_counter() - began, fitted.predict(sequences)
        per_step = fitted.score_samples(sequences).sum() / sum(map(len, sequences))
        print(f"gene_families, {estimator.__name__}: {taken:.0f} s")
        print(f"  NMI {nmi(table['label'], found):.3f}, {per_step:.4f} nats per step")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, across_sites, synthetic, vowels, genes)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
