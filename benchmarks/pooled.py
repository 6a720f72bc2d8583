"""What one would write without dmc_dask, given all the records: the peer of the federated jobs.

    python benchmarks/pooled.py JOB FAMILY K MODEL OUT FILE...

JOB is fit, label, both, choose (the best k up to K), tables (by cluster) or summaries (by file).
Each job imports only what it needs.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd

N_STATES = 4
PEERS = {
    "gaussian": "scikit-learn",
    "mixed": "(scikit-learn, one-hot)",
    "tabular": "(scikit-learn, one-hot)",
    "vmf": "(scikit-learn's k-means)",
    "categorical-hmm": "hmmlearn",
    "gaussian-hmm": "hmmlearn",
}


def read(family, files):
    if family == "vmf":
        from scipy.sparse import load_npz, vstack

        return vstack([load_npz(file) for file in files], format="csr")
    frame = pd.concat(map(pd.read_csv, files))
    if family.endswith("hmm"):
        ids = frame.pop("id").to_numpy()
        return np.split(frame.to_numpy(), np.flatnonzero(np.diff(ids)) + 1)
    return frame


def stacked(sequences):
    return np.concatenate([s.reshape(len(s), -1) for s in sequences]), list(map(len, sequences))


def arguments(family, records):
    if family == "vmf":
        from sklearn.preprocessing import normalize

        return (normalize(records),)
    if family.endswith("hmm"):
        return stacked(records)
    return (pd.get_dummies(records, dtype=float) if family != "gaussian" else records,)


def fit(family, records, k, n_states=N_STATES):
    if family == "vmf":
        from sklearn.cluster import KMeans

        model = KMeans(k, n_init=4, random_state=0)
    elif family.endswith("hmm"):
        model = _blocks_of_states(family, k, n_states, len(records))
    else:
        from sklearn.mixture import GaussianMixture

        model = GaussianMixture(k, random_state=0)
    return model.fit(*arguments(family, records))


def _blocks_of_states(family, k, n, n_sequences):
    """A mixture of k models is one model of k blocks of states, between which it never moves."""
    from hmmlearn.hmm import CategoricalHMM, GaussianHMM
    from scipy.linalg import block_diag

    kind, drawn = (CategoricalHMM, "e") if family == "categorical-hmm" else (GaussianHMM, "mc")
    stop = {"n_iter": 100, "tol": 1e-3 * n_sequences}
    model = kind(k * n, init_params=drawn, random_state=0, implementation="scaling", **stop)
    model.startprob_ = np.full(k * n, 1 / (k * n))
    model.transmat_ = block_diag(*np.random.default_rng(0).dirichlet(np.ones(n), (k, n)))
    return model


def label(family, model, records):
    given = arguments(family, records)
    if family.endswith("hmm"):
        return model.predict(*given)[np.cumsum(given[1]) - 1] // N_STATES
    return model.predict(*given)


def choose(family, records, most):
    """A fit of each k. Comparing them would cost a little more."""
    return [fit(family, records, k) for k in range(1, most + 1)][-1]


def tables(family, model, records):
    return records.groupby(label(family, model, records)).describe(include="all")


def main(job, family, k, kept, out, *files):
    if job == "summaries":
        pd.concat([pd.read_csv(file).describe(include="all") for file in files]).to_csv(out)
        return
    records = read(family, files)
    if job in ("label", "tables"):
        model = pickle.loads(Path(kept).read_bytes())
    else:
        model = (choose if job == "choose" else fit)(family, records, int(k))
        Path(kept).write_bytes(pickle.dumps(model))
    if job == "tables":
        tables(family, model, records).to_csv(out)
    elif job != "fit":
        pd.Series(label(family, model, records)).to_csv(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
