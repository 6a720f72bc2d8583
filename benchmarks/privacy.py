"""What releases reveal, what differential privacy costs, and how long the gate takes.

Name any of subtraction, differential and gate_time to run only those. See also membership.py.
"""

import sys
import time

import numpy as np
import pandas as pd
from scipy.sparse import load_npz
from sklearn.metrics import normalized_mutual_info_score
from timing import data_folder

from dmc_dask import (
    CategoricalHMM,
    DistributedMixture,
    Gaussian,
    GaussianHMM,
    Mixed,
    Mixture,
    Privacy,
    Reading,
    VonMisesFisher,
)
from dmc_dask.privacy.local import Request, fit_and_release
from dmc_dask.protocol.messages import ReleaseRequest, new_run
from dmc_dask.records.convert import as_block
from dmc_dask.records.source import Source
from dmc_dask.site.answer import answer
from dmc_dask.site.ledger import Ledger
from dmc_dask.site.local import LocalSite


def table(name):
    return pd.read_csv(data_folder() / name / f"{name}.csv")


def features(frame):
    return frame.drop(columns=["label", "site"], errors="ignore").to_numpy(float)


def laboratories():
    return [pd.read_csv(file) for file in sorted((data_folder() / "hipc_cytometry").glob("*.csv"))]


def text(name):
    return load_npz(data_folder() / name / "counts.npz").tocsr()


def sequences(name):
    frame = table(name).drop(columns=["step", "label"], errors="ignore")
    runs = [rows.drop(columns="sequence").to_numpy() for _, rows in frame.groupby("sequence")]
    return [run[:, 0] if run.shape[1] == 1 else run for run in runs]


def block(records, family):
    return as_block(records, family, None)


def release(records, request):
    return fit_and_release("site", Source.of(records), request)[0]


def averaged(records, columns):
    """The mean and covariance of the first columns, over one release for each choice of them."""
    found = []
    for i, chosen in enumerate(columns):
        request = Request(Gaussian(), 1, 1, Privacy(max_rounds=i, max_auc=1))
        made = release(block(records[:, chosen], Gaussian()), request).model.components
        found.append(np.vstack([made.means[0], made.covariances[0]])[:-1, :-1])
    mean = np.mean(found, axis=0)
    return mean[0], mean[1:]


def subtraction(n_requests=25):
    print("Error of the best estimate of an added record, to the mean's: same columns, others")
    # At one size, the added row's weight is fixed in part; at 30 it happens to be a high one.
    for low, high, d in (20, 29, 4), (20, 29, 16), (30, 30, 12):
        rng = np.random.default_rng(0)
        ratios = []
        for last in [d] * n_requests, range(d, d + n_requests):
            columns, added, clues = [[*range(d), j] for j in last], [], []
            for n in rng.integers(low, high + 1, 40):
                records = rng.normal(size=(n + 1, d + n_requests))
                old, new = averaged(records[:n], columns), averaged(records, columns)
                linear = (n + 1) * (new[0] - old[0])
                values, vectors = np.linalg.eigh((n + 1) * new[1] - n * old[1])
                leading = vectors[:, -1] * np.sqrt(abs(values[-1]))
                added.append(records[n, :d] - records[:n, :d].mean(axis=0))
                clues.append(np.c_[linear, leading * np.sign(leading @ linear)])
            added, clues = np.concatenate(added), np.concatenate(clues)
            errors = added - clues @ np.linalg.lstsq(clues, added)[0]
            ratios.append(f"{np.linalg.norm(errors) / np.linalg.norm(added):.2f}")
        print(f"{f'{low} to {high} records, {d} columns':34}", *ratios, flush=True)


def differential():
    print("Differential privacy at delta 1e-6: the mean of five runs (and their range)")

    def report(title, found):
        print(f"{title:58} {np.mean(found):.3f} ({min(found):.3f} to {max(found):.3f})", flush=True)

    frames = laboratories()
    for size, epsilon in (1000, 1), (None, 0.1):
        privacy = Privacy(epsilon=epsilon, bounds=(0, 4096))
        for name, family in ("default", None), ("full", Gaussian()):
            found = []
            for seed in range(5):
                own = [frame.sample(size or len(frame), random_state=seed) for frame in frames]
                sites, labels = list(map(features, own)), pd.concat(own)["label"]
                fit = DistributedMixture(10, family, privacy=privacy, random_state=seed)
                predicted = fit.fit(sites).predict(np.vstack(sites))
                found.append(normalized_mutual_info_score(labels, predicted))
            report(f"NMI, cytometry, {len(labels):,} records, epsilon {epsilon}, {name}", found)

    trial = pd.read_csv(data_folder() / "ist_stroke/ist.csv", encoding="latin1", low_memory=False)
    levels = {"RCONSC": list("DFU"), "SEX": list("FM")}
    levels |= {f"RDEF{i}": list("CNY") for i in range(1, 9)}
    privacy = Privacy(epsilon=1, bounds={"AGE": (16, 100), "RSBP": (70, 300)}, levels=levels)
    records, family = trial[[*privacy.bounds, *levels]], Mixed(list(levels), "diag")
    hospitals = [own for _, own in records.groupby(trial["HOSPNUM"])]
    pooled = Mixture(4, family).fit(records).score(records)
    fits = (DistributedMixture(4, family, privacy=privacy, random_state=s) for s in range(5))
    gaps = [pooled - fit.fit(hospitals).score(records) for fit in fits]
    report(f"Nats below the pooled {pooled:.2f}, ist_stroke, epsilon 1", gaps)


def gate_time():
    print("Processor seconds for a site's release, without and with the gate")
    rng = np.random.default_rng(0)
    large = (
        rng.normal(size=(500_000, 16)) + rng.normal(size=(10, 16))[rng.integers(10, size=500_000)]
    )
    for title, records, family, k in (
        ("cytometry, from its file", data_folder() / "hipc_cytometry/stanford.csv", Gaussian(), 10),
        ("cytometry, one laboratory", features(laboratories()[2]), Gaussian(), 10),
        ("pendigits, a fifth, full", features(table("pendigits"))[::5], Gaussian(), 10),
        (
            "pendigits, a fifth, spherical",
            features(table("pendigits"))[::5],
            Gaussian("spherical"),
            10,
        ),
        ("500,000 x 16", large, Gaussian(), 10),
        ("classic4, a fifth", text("classic4")[::5], VonMisesFisher(tfidf=True), 4),
        ("mvad", sequences("mvad"), CategoricalHMM(5), 4),
        ("japanese_vowels", sequences("japanese_vowels"), GaussianHMM(5), 9),
    ):
        times = np.empty((5, 2))
        site = LocalSite("site", records, Reading(ignore="label"), ledger=Ledger())
        for repeat, gated in np.ndindex(times.shape):
            start = time.process_time()
            policy = Privacy() if gated else Privacy.off()
            answer(site, ReleaseRequest(run=new_run(), family=family, clusters=k, privacy=policy))
            times[repeat, gated] = time.process_time() - start
        without, gated = times.min(axis=0)
        print(f"{title:34} {without:.3f}   {gated:.3f}   {gated / without - 1:+.0%}", flush=True)


if __name__ == "__main__":
    for benchmark in subtraction, differential, gate_time:
        if benchmark.__name__ in sys.argv or len(sys.argv) == 1:
            benchmark()
