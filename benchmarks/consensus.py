"""Consensus beside ccHBGF (pip install ccHBGF), on one thread, and from zarr to zarr at scale.

python benchmarks/consensus.py [speed] [pools] [noise] [many] [scale]
"""

import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from sklearn.metrics import adjusted_rand_score
from threadpoolctl import threadpool_limits
from timing import data_folder, seconds

from dmc_dask import Consensus
from dmc_dask.metrics import nmi

POOLS = ("PD", "USPS", "LR", "MNIST", "LS", "ISOLET", "Texture", "ODR")
EVEN, UNEVEN = [0.1] * 10, [0.5, 0.15, 0.15, 0.08] + [0.02] * 6


def noisy(n, shares=EVEN, seed=0):
    """Twenty copies of the truth, in which 30% of the labels are drawn at random."""
    rng = np.random.default_rng(seed)
    truth = rng.choice(10, n, p=shares)
    random = rng.integers(10, size=(n, 20))
    return np.where(rng.random((n, 20)) < 0.3, random, truth[:, None]), truth


def peer(labelings, k):
    from ccHBGF import find_consensus

    return find_consensus(labelings, k, random_state=0)


def ours(method):
    return lambda labelings, k: Consensus(k, method=method).fit_predict(labelings)


def speed():
    print(f"{'objects':>10} {'method':>7} {'seconds':>8} {'ratio':>6} {'NMI':>6}")
    methods = {"ccHBGF": peer} | {method: ours(method) for method in ("auto", "mcla", "hbgf")}
    for n in (10_000, 100_000, 1_000_000):
        labelings, truth = noisy(n)
        times = {}
        for name, combine in methods.items():
            quality = nmi(combine(labelings, 10), truth)
            times[name] = seconds(lambda combine=combine, given=labelings: combine(given, 10))
            ratio = times["ccHBGF"] / times[name]
            print(f"{n:>10,} {name:>7} {times[name]:>8.3f} {ratio:>6.1f} {quality:>6.3f}")


def pools():
    """NMI and seconds, as means over ten ensembles per pool: labelings 0-9, 10-19 and so on."""

    def measure(combine, labelings, truth):
        start = time.perf_counter()
        labels = combine(labelings, len(set(truth)))
        return time.perf_counter() - start, nmi(labels, truth)

    def show(name, row):
        (own, quality), (theirs, their_quality) = row
        print(f"{name:>8} {quality:>6.3f} {their_quality:>6.3f} {own:>8.3f} {theirs / own:>6.1f}")

    print(f"{'pool':>8} {'auto':>6} {'ccHBGF':>6} {'seconds':>8} {'ratio':>6}")
    methods, rows = (ours("auto"), peer), []
    for name in POOLS:
        pool = np.load(data_folder() / "ensembles_huang" / f"{name}.npz")
        truth, ensembles = pool["label"], np.split(pool["labelings"].T, 10, axis=1)
        for combine in methods:
            measure(combine, ensembles[0], truth)  # compiles
        rows.append(np.mean([[measure(f, e, truth) for f in methods] for e in ensembles], axis=0))
        show(name, rows[-1])
    show("mean", np.mean(rows, axis=0))


def noise():
    """The worst of five draws of 10,000 objects. A missing block is 40% of a labeling."""
    for name, shares in (("even", EVEN), ("uneven", UNEVEN)):
        for missing in (0, 4000):
            scores = []
            for seed in range(5):
                labelings, truth = noisy(10_000, shares, seed)
                for q in range(20):
                    labelings[(500 * q + np.arange(missing)) % 10_000, q] = -1
                scores.append(nmi(ours("auto")(labelings, 10), truth))
            print(f"{name:>7} sizes, {missing:>4} missing per labeling: NMI {min(scores):.3f}")


def many(n=200_000, width=12):
    """Processor time as k grows, beside a majority vote by one who knows the labels' meaning."""
    ours("auto")(np.random.default_rng(0).integers(400, size=(4000, 8)), 400)  # compiles
    ours("auto")(noisy(30_000)[0], 10)
    times = {}
    for k in (200, 2000):
        rng = np.random.default_rng(k)
        sizes = rng.uniform(1, 3, k)
        truth = rng.choice(k, n, p=sizes / sizes.sum())
        random = rng.integers(k, size=(n, width))
        copies = np.where(rng.random((n, width)) < 0.35, random, truth[:, None])
        labelings = np.column_stack([rng.permutation(k)[copy] for copy in copies.T])
        agreeing = (copies[:, :, None] == copies[:, None]).sum(axis=2)
        majority = copies[np.arange(n), agreeing.argmax(axis=1)]
        start = time.process_time()
        labels = ours("auto")(labelings, k)
        times[k] = time.process_time() - start
        print(
            f"k={k:,}: {times[k]:.2f} s, {times[k] / times[200]:.1f} times k=200; "
            f"ARI {adjusted_rand_score(truth, labels):.4f}, "
            f"majority {adjusted_rand_score(truth, majority):.4f}",
            flush=True,
        )


def scale(sizes=(5_000_000, 50_000_000), chunk=250_000):
    import psutil
    import zarr
    from distributed import Client

    cluster = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": "1GB"}
    with Client(**cluster, dashboard_address="127.0.0.1:0") as client:
        client.run(ours("auto"), noisy(30_000)[0], 10)  # loads the kernels
        workers = [psutil.Process(pid) for pid in client.run(lambda: psutil.Process().pid).values()]
        for n in sizes:
            with tempfile.TemporaryDirectory() as folder:
                source = zarr.create_array(
                    Path(folder, "in.zarr"), shape=(n, 20), chunks=(chunk, 20), dtype="int8"
                )
                for start in range(0, n, chunk):
                    source[start : start + chunk], truth = noisy(chunk, seed=start)
                began, peak = time.perf_counter(), 0
                fitted, output = Consensus(10), Path(folder, "out.zarr")
                run = threading.Thread(target=fitted.fit, args=[source], kwargs={"output": output})
                run.start()
                while run.is_alive():
                    peak = max(peak, *(worker.memory_info().rss for worker in workers))
                    run.join(0.05)
                print(
                    f"{n:>11,} objects: {time.perf_counter() - began:.1f} s, "
                    f"{peak / 1e6:.0f} MB in the fuller worker, "
                    f"NMI {nmi(fitted.labels_[-chunk:], truth):.3f} on the last chunk"
                )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, pools, noise, many, scale)}
    with threadpool_limits(1):
        for name in sys.argv[1:] or parts:
            parts[name]()
