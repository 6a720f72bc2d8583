"""Gaussian EM beside scikit-learn and, where it is installed, pomegranate.

python benchmarks/gaussian.py [iteration] [missing] [sparse] [wide] [whole]

All but the last measure processor time on one thread.
"""

import sys
import time
import tracemalloc
import warnings
from functools import partial
from importlib.util import find_spec
from itertools import product

import numpy as np
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture
from threadpoolctl import threadpool_limits
from timing import geometric_mean, seconds, seconds_per_iteration

from dmc_dask import DistributedMixture, Gaussian, Mixture, Tabular

SHAPES = [
    (200_000, 8, 5),
    (200_000, 16, 10),
    (100_000, 50, 15),
    (100_000, 64, 20),
    (100_000, 16, 100),
]
per_iteration = partial(seconds_per_iteration, clock=time.process_time)


def overlapping(n, d, k, seed=0):
    """Unit-variance clusters whose centres lie about four deviations apart."""
    rng = np.random.default_rng(seed)
    centres = rng.normal(size=(k, d)) * 3 / np.sqrt(d)
    return centres[rng.integers(k, size=n)] + rng.normal(size=(n, d))


def ours(records, k, covariance, n_iter):
    Mixture(k, Gaussian(covariance), n_init=1, max_iter=n_iter, tol=0).fit(records)


def scikit_learn(records, k, covariance, n_iter):
    options = {"init_params": "random_from_data", "reg_covar": 1.0, "random_state": 0}
    GaussianMixture(k, covariance_type=covariance, max_iter=n_iter, tol=0, **options).fit(records)


def pomegranate(records, k, covariance, n_iter):
    import torch
    from pomegranate.distributions import Normal
    from pomegranate.gmm import GeneralMixtureModel

    torch.set_num_threads(1)
    rows, d = torch.from_numpy(records).float(), records.shape[1]
    spread = torch.eye(d) if covariance == "full" else torch.ones(d)
    parts = [Normal(rows[j].clone(), spread.clone(), covariance_type=covariance) for j in range(k)]
    model = GeneralMixtureModel(parts)
    for _ in range(n_iter):
        model.summarize(rows)
        model.from_summaries()


@threadpool_limits.wrap(1)
def iteration():
    square = np.ones((1500, 1500))
    peak = 2 * 1500**3 / seconds(lambda: square @ square, clock=time.process_time)
    print(f"One iteration, one thread. Matrix products reach {peak / 1e9:.0f} GFLOP/s.")
    peers = [scikit_learn] + [pomegranate] * bool(find_spec("pomegranate"))
    for covariance in "full", "diag":
        ratios = []
        for n, d, k in SHAPES:
            task = overlapping(n, d, k), k, covariance
            own = per_iteration(partial(ours, *task), 2, 12 if d * k > 200 else 42)
            theirs = [per_iteration(partial(peer, *task), 1, 3, 2) for peer in peers]
            ratios.append(theirs[0] / own)
            flops = n * k * (2 * d * (d + 1) if covariance == "full" else 8 * d)
            versus = (
                f"{peer.__name__} {t / own:4.1f}x" for peer, t in zip(peers, theirs, strict=True)
            )
            print(
                f"{covariance} {n:,} x {d}, k={k}: {own * 1e3:.1f} ms,",
                f"{flops / own / peak:.0%} of that rate;",
                *versus,
                flush=True,
            )
        print(f"{covariance}: geometric mean {geometric_mean(ratios):.1f}x scikit-learn")


@threadpool_limits.wrap(1)
def missing():
    records = overlapping(200_000, 16, 10)
    gappy = np.where(np.random.default_rng(0).random(records.shape) < 0.1, np.nan, records)
    for covariance in "full", "diag":
        complete, incomplete = (
            per_iteration(partial(ours, data, 10, covariance), 2, 12) for data in (records, gappy)
        )
        print(f"{covariance}: a tenth of cells missing costs {incomplete / complete:.1f}x")


@threadpool_limits.wrap(1)
def sparse(n=20_000, d=50, k=5):
    """Whole fits with 60% of the cells missing. Correlations then take EM many iterations."""
    rng = np.random.default_rng(1)
    labels, noise = rng.integers(k, size=n), rng.normal(size=(n, d))
    centres, loadings = 2 * rng.normal(size=(k, d)), rng.normal(size=(k, 5, d)) / 3
    shared = np.einsum("nf,nfd->nd", rng.normal(size=(n, 5)), loadings[labels])
    gaps, spreads = rng.random((n, d)) < 0.6, {"independent": noise, "correlated": noise + shared}
    for family, (name, spread) in product([Tabular(), Gaussian()], spreads.items()):
        records, times, model = centres[labels] + spread, [], Mixture(k, family, random_state=0)
        for data in records, np.where(gaps, np.nan, records):
            model.fit(data[:100])  # compiles
            times.append(seconds(partial(model.fit, data), 1, time.process_time))
            print(
                f"{family.name}, {name} columns, {np.isnan(data).mean():.0%} missing: "
                f"{times[-1]:.2f} s, {times[-1] / times[0]:.1f}x the complete fit; "
                f"{model.n_iter_} iterations, "
                f"ARI {adjusted_rand_score(labels, model.predict(data)):.3f}",
                flush=True,
            )


@threadpool_limits.wrap(1)
def wide(n=30_000, d=200, k=4):
    """Whole fits with default settings, of clusters about 4 and 12 deviations apart."""
    rng = np.random.default_rng(0)
    labels, centres = rng.integers(k, size=2 * n), rng.normal(size=(k, d)) * 3 / np.sqrt(d)
    for name, scale in ("overlapping", 1), ("separate", 3):
        records, others = np.split(scale * centres[labels] + rng.normal(size=(2 * n, d)), 2)
        times = []
        for title, model in [
            ("scikit-learn", GaussianMixture(k, random_state=0)),
            ("Gaussian()", Mixture(k, Gaussian(), random_state=0)),
            ("default", Mixture(k, random_state=0)),
        ]:
            model.fit(records[:300])  # compiles
            times.append(seconds(partial(model.fit, records), 1, time.process_time))
            print(
                f"{name}, {title}: {times[-1]:.2f} s, {times[0] / times[-1]:.1f}x; "
                f"on other records {model.score(others):.3f}, "
                f"ARI {adjusted_rand_score(labels[n:], model.predict(others)):.3f}",
                flush=True,
            )


def whole():
    records, held_out = np.split(overlapping(2_100_000, 16, 10), [2_000_000])
    sites, own, peer = (
        np.split(records, 4),
        DistributedMixture(10),
        GaussianMixture(10, random_state=0),
    )
    own_time, peer_time = seconds(lambda: own.fit(sites)), seconds(lambda: peer.fit(records), 1)
    tracemalloc.start()
    own.fit(sites)
    print(
        f"2,000,000 x 16, k=10, four sites, all cores: {own_time:.2f} s, "
        f"{peer_time / own_time:.1f}x pooled scikit-learn; "
        f"held-out {own.score(held_out):.4f} against {peer.score(held_out):.4f}; "
        f"{tracemalloc.get_traced_memory()[1] >> 20} MB beyond the data"
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parts = {part.__name__: part for part in (iteration, missing, sparse, wide, whole)}
    for name in sys.argv[1:] or parts:
        parts[name]()
