"""Summed rounds against pooling on real centres, and what their masks cost.

DMC_DATA=... PYTHONPATH=. python benchmarks/rounds.py [PART...] [--seeds 5]

The parts are tables, defaults, others, masks and large.
"""

import argparse
import time
import warnings
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from gaussian import overlapping
from hmm import read_vowels
from sklearn.metrics import normalized_mutual_info_score as nmi
from sklearn.mixture import GaussianMixture
from timing import data_folder, seconds
from vmf import TEXT_SETS, text_set

from dmc_dask import (
    CategoricalHMM,
    DistributedMixture,
    Gaussian,
    GaussianHMM,
    Mixture,
    Tabular,
    VonMisesFisher,
)
from dmc_dask.privacy import masks as masking
from dmc_dask.privacy.roster import Member, Roster
from dmc_dask.privacy.totals import Candidates
from dmc_dask.simulation.splits import even
from tests.centres import CENTRES, standard_errors_off


def tables(seeds, default=False):
    print("Nats per record above Mixture with ten starts on the pooled records")
    rows = {}
    for name, read in CENTRES.items():
        frame, sites, family, k = read(data_folder())
        family, found = Tabular(getattr(family, "categorical", ())) if default else family, []
        for seed in range(seeds):
            pooled = Mixture(k, family, n_init=10, random_state=seed).fit(frame).score(frame)
            row = {"pooled": pooled}
            for rounds in 0, 5, "auto":
                if rounds == 0 and name == "eicu_demo":  # No site can release.
                    continue
                began = time.process_time()
                fitted = DistributedMixture(k, family, rounds=rounds, random_state=seed).fit(sites)
                row[f"rounds={rounds}"] = fitted.score(frame) - pooled
                row["processor seconds"] = time.process_time() - began
            row["exchanges"] = fitted.summary_["rounds"]["exchanges"]
            row["left out"] = len(fitted.summary_["left_out"])
            row["worst mean, in errors"] = standard_errors_off(fitted.model_, frame).max()
            found.append(row)
        rows[name] = pd.DataFrame(found).mean()
    print(pd.DataFrame(rows).round(3).to_string())


def defaults(seeds):
    """The same tables under the default family."""
    tables(seeds, default=True)


def others(seeds):
    print("NMI with the known classes, at five even sites (sequences: three)")
    genes = pd.read_csv(data_folder() / "gene_families" / "gene_families.csv")
    sets = {name: (*text_set(name), VonMisesFisher(tfidf=True), k) for name, k in TEXT_SETS.items()}
    sets["japanese_vowels"] = (*read_vowels(), GaussianHMM(), 9)
    sets["gene_families"] = (
        [s[:300] for s in genes["symbols"]],
        genes["label"],
        CategoricalHMM(),
        7,
    )
    for name, (records, labels, family, k) in sets.items():
        found = []
        for seed in range(seeds):
            home = even(labels, np.random.default_rng(seed), 3 if family.sequential else 5)
            rows = [np.flatnonzero(home == site) for site in np.unique(home)]
            sites = [[records[i] for i in r] if family.sequential else records[r] for r in rows]
            pooled = Mixture(k, family, n_init=10, random_state=seed).fit(records)
            row = {"pooled": nmi(labels, pooled.predict(records))}
            for rounds in 0, "auto":
                began = time.process_time()
                fitted = DistributedMixture(k, family, rounds=rounds, random_state=seed).fit(sites)
                row[f"rounds={rounds}"] = nmi(labels, fitted.predict(records))
                row[f"seconds, {rounds}"] = time.process_time() - began
            found.append(row | {"exchanges": fitted.summary_["rounds"]["exchanges"]})
        print(f"{name:16}", pd.DataFrame(found).mean().round(3).to_dict(), flush=True)


def masks(_):
    model = Mixture(10, Gaussian()).fit(overlapping(5000, 16, 10)).model_
    secrets = {f"site{i:04}": np.random.default_rng(i).bytes(32) for i in range(1000)}
    members = tuple(Member(s, 100, 0, masking.public_key(key).hex()) for s, key in secrets.items())
    for n_models in 1, 24:
        words = np.zeros(Candidates([model] * n_models, Roster(members, 11)).size, np.uint64)
        began = time.process_time()
        for name in list(secrets)[:100]:
            # As at a site that has just started: it orders the ring, and agrees on every secret.
            masking.agreed.cache_clear()
            roster = Roster(members, 11)
            masking.masked(words, secrets[name], roster.places[name], roster.keys, bytes(32))
        each = 10 * (time.process_time() - began)
        print(
            f"1,000 sites, {n_models} x 10 components in 16 columns: {each:.1f} ms of masks a site"
        )


def large(_):
    records, held_out = np.split(overlapping(2_100_000, 16, 10), [2_000_000])
    peer = GaussianMixture(10, random_state=0)
    theirs = seconds(lambda: peer.fit(records), 1)
    print("2,000,000 x 16, k=10, four sites. Mean log-likelihood of the records, and of others")
    print(f"  scikit-learn: {theirs:.1f} s, {peer.score(records):.5f}, {peer.score(held_out):.5f}")
    for family, rounds in product([Gaussian("full"), Tabular()], [0, "auto"]):
        ours = DistributedMixture(10, family, rounds=rounds)
        taken = seconds(partial(ours.fit, np.split(records, 4)))
        scores = f"{ours.score(records):.5f}, {ours.score(held_out):.5f}"
        print(f"  {family.name}, rounds={rounds}: {taken:.2f} s ({theirs / taken:.1f}x), {scores}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parts = {part.__name__: part for part in (tables, defaults, others, masks, large)}
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments.seeds)
