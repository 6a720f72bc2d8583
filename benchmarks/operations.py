"""The jobs on one machine that everything.py times.

Each group yields (title, our job, the peers' jobs by name). A job is a function, or the
arguments of a Python process. A peer in brackets is a baseline. Fits run ten iterations from
one start on both sides, unless the title says "default".
"""

import sqlite3
from contextlib import closing
from functools import partial
from importlib.util import find_spec

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import scipy.io
import scipy.sparse
import zarr
from consensus import peer as cchbgf
from gaussian import overlapping
from hmm import draw, random_truth
from pooled import stacked
from scipy.stats import vonmises_fisher
from sklearn.mixture import GaussianMixture
from sklearn.preprocessing import normalize
from vmf import known_mixture, plain_fit

import dmc_dask as dmc
from dmc_dask.families.hmm import to_hmmlearn
from dmc_dask.io.records import read_records

TEN = {"n_init": 1, "max_iter": 10, "tol": 0}


def rows(usual, scale, least=30):
    return max(least, int(usual * scale))


def estimator_jobs(title, ours, theirs, records, their_records=None, peer="scikit-learn"):
    given = records if their_records is None else their_records
    yield f"fit {title}", partial(ours.fit, records), {peer: partial(theirs.fit, given)}
    for name in "predict", "score_samples":
        own, other = partial(getattr(ours, name), records), partial(getattr(theirs, name), given)
        yield f"{name} {title}", own, {peer: other}
    yield (
        f"sample {title}",
        partial(ours.sample, len(records)),
        {peer: partial(theirs.sample, len(records))},
    )


def gaussian(scale, _):
    usual = overlapping(rows(50_000, scale), 12, 8, seed=1)
    cases = [(name, usual, 8, name) for name in ("full", "tied", "diag", "spherical")]
    cases += [
        ("float32", usual.astype(np.float32), 8, "full"),
        ("Fortran order", np.asfortranarray(usual), 8, "full"),
        ("frame", pd.DataFrame(usual).add_prefix("c"), 8, "full"),
        ("d=2, k=2", overlapping(rows(100_000, scale), 2, 2), 2, "full"),
        ("d=3, k=500", overlapping(rows(5_000, scale, 1000), 3, 500), 500, "full"),
        ("d=300, k=3", overlapping(rows(3_000, scale), 300, 3), 3, "full"),
        ("d=300, diag", overlapping(rows(10_000, scale), 300, 8), 8, "diag"),
    ]
    for title, records, k, covariance in cases:
        ours = dmc.Mixture(k, dmc.Gaussian(covariance), **TEN)
        theirs = GaussianMixture(k, covariance_type=covariance, random_state=0, **TEN)
        yield from estimator_jobs(title, ours, theirs, records)
    peer = {"scikit-learn": partial(GaussianMixture(8, random_state=0).fit, usual)}
    yield "default fit", partial(dmc.Mixture(8).fit, usual), peer


def mixed(scale, _):
    numbers = overlapping(rows(50_000, scale), 10, 5)
    frame = pd.DataFrame(numbers).add_prefix("c")
    names = list(frame.columns[6:])
    frame[names] = np.digitize(frame[names], [-1, 0, 1])
    ours = dmc.Mixture(5, dmc.Mixed(categorical=names), **TEN)
    coded = pd.get_dummies(frame, columns=names, dtype=float)
    theirs = GaussianMixture(5, random_state=0, **TEN)
    yield from estimator_jobs("mixed", ours, theirs, frame, coded, "(scikit-learn, one-hot)")


def tabular(scale, _):
    frame = pd.DataFrame(overlapping(rows(50_000, scale), 10, 5)).add_prefix("c")
    frame = frame.assign(c0=np.exp(frame["c0"]), c1=frame["c1"] > 0, c2=frame["c2"].round().abs())
    wide, peer = overlapping(rows(10_000, scale), 200, 5), "(scikit-learn)"
    for title, records in ("default family", frame), ("default family, d=200", wide):
        theirs = GaussianMixture(5, random_state=0, **TEN)
        yield from estimator_jobs(title, dmc.Mixture(5, **TEN), theirs, records, peer=peer)
    gaps = np.where(np.random.default_rng(1).random(wide.shape) < 0.3, np.nan, wide)
    ours = dmc.Mixture(5, **TEN)
    whole = {"(our fit without gaps)": partial(ours.fit, wide)}
    yield "fit default family, d=200, 30% gaps", partial(ours.fit, gaps), whole


def vmf(scale, _):
    rng = np.random.default_rng(1)
    dense = known_mixture(64, np.full(8, 40), rng)[0](rows(50_000, scale))
    sparse = scipy.sparse.random_array((rows(10_000, scale, 100), 20_000), density=0.004, rng=rng)
    for title, records in ("vmf dense", dense), ("vmf sparse", normalize(sparse.tocsr())):
        ours = dmc.Mixture(8, dmc.VonMisesFisher(), **TEN).fit(records)
        directions, concentrations = ours.directions_, ours.concentrations_

        def scores(records=records, scaled=directions.T * concentrations):
            return normalize(records) @ scaled

        plain = {"(NumPy annealing and EM)": partial(plain_fit, records, 8, 10)}
        yield f"fit {title}", partial(ours.fit, records), plain
        yield (
            f"predict {title}",
            partial(ours.predict, records),
            {"(NumPy)": lambda f=scores: f().argmax(axis=1)},
        )
        peer = {"(NumPy)": lambda f=scores: scipy.special.logsumexp(f(), axis=1)}
        yield f"score_samples {title}", partial(ours.score_samples, records), peer
        if records is dense:
            peer = {
                "SciPy": partial(vonmises_fisher(directions[0], concentrations[0]).rvs, len(dense))
            }
            yield f"sample {title}", partial(ours.sample, len(dense)), peer


def hmm(scale, _):
    rng = np.random.default_rng(1)
    ragged = rng.integers(10, 90, rows(500, scale, 10))
    for title, family, lengths in [
        ("categorical hmm", dmc.CategoricalHMM(4), ragged),
        ("gaussian hmm", dmc.GaussianHMM(4), ragged),
        ("one long sequence", dmc.CategoricalHMM(4), [rows(200_000, scale)]),
    ]:
        sequences = draw(random_truth(family, 1, rng), lengths, rng)
        ours = dmc.Mixture(1, family, **TEN).fit(sequences)
        (theirs,), steps = to_hmmlearn(ours), stacked(sequences)
        theirs.implementation, theirs.n_iter = "scaling", 10
        theirs.monitor_.n_iter, theirs.monitor_.tol = 10, -np.inf
        score = {"hmmlearn": partial(theirs.score, *steps)}
        yield f"predict {title}", partial(ours.predict, sequences), score
        yield f"score_samples {title}", partial(ours.score_samples, sequences), score
        if len(lengths) > 1:
            few = lengths[: len(lengths) // 5]  # the peer is very slow
            peer = {"hmmlearn": partial(theirs.sample, sum(few))}
            yield f"sample {title}", partial(ours.sample, len(few)), peer
        yield (
            f"fit {title}",
            partial(ours.fit, sequences),
            {"hmmlearn": partial(theirs.fit, *steps)},
        )


def noisy_labelings(n, n_labelings, k):
    rng = np.random.default_rng(1)
    guesses = rng.integers(k, size=(n, n_labelings))
    return np.where(rng.random(guesses.shape) < 0.25, guesses, rng.integers(k, size=(n, 1)))


def consensus(scale, _):
    for n, n_labelings, k in (100_000, 15, 7), (100_000, 15, 2), (5_000, 500, 7), (2_000, 10, 500):
        labelings = noisy_labelings(rows(n, scale, 3 * k), n_labelings, k)
        for method in ("auto", "hbgf") if find_spec("ccHBGF") else ():
            ours, peer = (
                partial(dmc.Consensus(k, method=method).fit, labelings),
                partial(cchbgf, labelings, k),
            )
            yield f"consensus {method}, {n_labelings} labelings, k={k}", ours, {"ccHBGF": peer}


def reading(scale, folder):
    pa.set_cpu_count(1)
    values = overlapping(rows(100_000, scale), 12, 8).round(5)
    frame = pd.DataFrame(values).add_prefix("c")
    counts = scipy.sparse.random_array((len(values), 5000), density=0.002, format="csr", rng=0)

    def via_pandas(read):
        return lambda path: np.ascontiguousarray(read(path).to_numpy(float))

    def via_arrow(read):
        return via_pandas(lambda path: read(path).to_pandas())

    text = {"pandas": via_pandas(pd.read_csv), "pyarrow": via_arrow(pa.csv.read_csv)}
    parquet = {"pandas": via_pandas(pd.read_parquet), "pyarrow": via_arrow(pa.parquet.read_table)}
    sheet = {"pandas": via_pandas(partial(pd.read_excel, engine="calamine"))}
    for suffix, write, peers in [
        ("csv", partial(frame.to_csv, index=False), text),
        ("csv.gz", partial(frame.to_csv, index=False), text),
        ("parquet", frame.to_parquet, parquet),
        ("xlsx", partial(frame[: rows(3000, scale)].to_excel, index=False), sheet),
        ("npy", lambda path: np.save(path, values), {"NumPy": np.load}),
        ("zarr", lambda path: zarr.save_array(path, values), {"zarr": zarr.load}),
        ("npz", lambda path: scipy.sparse.save_npz(path, counts), {"SciPy": scipy.sparse.load_npz}),
        (
            "mtx",
            lambda path: scipy.io.mmwrite(path, counts),
            {"SciPy": lambda path: scipy.io.mmread(path).tocsr()},
        ),
    ]:
        family = dmc.VonMisesFisher() if suffix in ("npz", "mtx") else dmc.Gaussian()
        yield reading_job(folder / f"records.{suffix}", write, peers, family)


def reading_job(path, write, peers, family):
    def ours():
        return sum(map(len, read_records(path, family, dmc.Reading()).read()))

    write(path)
    theirs = {name: partial(read, path) for name, read in peers.items()}
    return f"read {path.name.partition('.')[2]}", ours, theirs


def extras(scale, folder):
    """The formats of the optional libraries, each beside that library's own reading."""
    import anndata
    import deltalake
    import flowio
    import pyreadstat
    import rdata
    from Bio import SeqIO

    frame = pd.DataFrame(overlapping(rows(20_000, scale), 12, 8).round(5)).add_prefix("c")

    def write_fcs(path):
        with path.open("wb") as file:
            flowio.create_fcs(file, frame.to_numpy().ravel().tolist(), list(frame))

    def write_h5ad(path):
        with pd.option_context("future.infer_string", False):  # anndata cannot write Arrow's text.
            anndata.AnnData(frame.to_numpy()).write_h5ad(path)

    def write_sql(path):
        with closing(sqlite3.connect(path)) as connection:
            frame.to_sql("t", connection, index=False)

    def read_sql(path):
        with closing(sqlite3.connect(path)) as connection:
            return pd.read_sql("SELECT * FROM t", connection)

    def write_fasta(path):
        letters = np.random.default_rng(1).choice(list("ACGT"), (len(frame) // 10, 200))
        path.write_text("".join(f">s{i}\n{''.join(own)}\n" for i, own in enumerate(letters)))

    for suffix, write, peer, read in [
        ("sav", partial(pyreadstat.write_sav, frame), "pyreadstat", pyreadstat.read_sav),
        ("dta", partial(pyreadstat.write_dta, frame), "pandas", pd.read_stata),
        ("xpt", partial(pyreadstat.write_xport, frame), "pyreadstat", pyreadstat.read_xport),
        ("rds", lambda path: rdata.write_rds(path, frame), "rdata", rdata.read_rds),
        ("fcs", write_fcs, "FlowIO", lambda path: flowio.FlowData(path).as_array()),
        ("h5ad", write_h5ad, "anndata", anndata.read_h5ad),
        ("sqlite", write_sql, "pandas", read_sql),
        (
            "delta",
            lambda path: deltalake.write_deltalake(path, frame),
            "deltalake",
            lambda path: deltalake.DeltaTable(path).to_pandas(),
        ),
        ("fasta", write_fasta, "Biopython", lambda path: list(SeqIO.parse(path, "fasta"))),
    ]:
        family = dmc.CategoricalHMM() if suffix == "fasta" else dmc.Gaussian()
        yield reading_job(folder / f"records.{suffix}", write, {peer: read}, family)
