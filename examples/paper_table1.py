"""Table 1 of Ghosh and Merugu, "Distributed Clustering with Limited Knowledge Sharing".

Each clusterer sees a few random features and partitions a similarity graph of the objects;
the consensus sees only their labels. Needs pymetis, and DMC_DATA set to a folder that holds

    pendigits/pendigits.csv   UCI pen-based digits, by E. Alpaydin and F. Alimoglu
    yahoo_k1/                 Yahoo! news K1 of the WebACE project: counts.npz and labels.csv
"""

import os
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pymetis
from scipy import sparse
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import normalize

from dmc_dask import Consensus, DmcWarning
from dmc_dask.metrics import nmi

PAPER = {"pendigits": (0.638, 0.479, 0.420), "yahoo": (0.410, 0.202, 0.160)}


def partition(similarity, k):
    graph = sparse.csr_array(similarity)
    graph.setdiag(0)
    graph.eliminate_zeros()
    adjacency = pymetis.CSRAdjacency(graph.indptr, graph.indices)
    weights = np.ceil(1000 * graph.data).astype(int)
    return np.array(pymetis.part_graph(k, adjacency, eweights=weights, recursive=True)[1])


def by_distance(view, k):
    """The graph joins each digit to its 30 nearest, since all pairs would be 60 million edges."""
    graph = kneighbors_graph(view, 30, mode="distance")
    graph.data = np.exp(-((graph.data / graph.data.mean()) ** 2) / 2)
    return partition(graph.maximum(graph.T), k)


def by_cosine(view, k):
    """A document with none of the view's terms gets no label."""
    labels, seen = np.full(view.shape[0], -1), view.sum(axis=1) > 0
    unit = normalize(view[seen])
    labels[seen] = partition(unit @ unit.T, k)
    return labels


def pendigits(folder):
    frame = pd.read_csv(folder / "pendigits" / "pendigits.csv")
    truth = frame.pop("label").to_numpy()
    return frame.to_numpy(float), truth


def yahoo(folder):
    counts = sparse.csr_array(sparse.load_npz(folder / "yahoo_k1" / "counts.npz"), dtype=float)
    means = counts.sum(axis=0) / counts.shape[0]
    truth = pd.read_csv(folder / "yahoo_k1" / "labels.csv")["label"].to_numpy()
    return counts[:, (means >= 0.01) & (means <= 0.1)], truth  # the paper's 2,903 terms


# The data, the clusterer, features per view, views, clusters
PROTOCOLS = {
    "pendigits": (pendigits, by_distance, 4, 10, 10),
    "yahoo": (yahoo, by_cosine, 128, 20, 40),
}


def trial(X, truth, cluster, n_features, n_views, k, seed):
    """NMI with the true classes of the consensus, the best input and the average input."""
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(truth))
    X, truth = X[order], truth[order]
    views = [X[:, rng.choice(X.shape[1], n_features, replace=False)] for _ in range(n_views)]
    labelings = np.column_stack([cluster(view, k) for view in views])
    with warnings.catch_warnings(action="ignore", category=DmcWarning):
        labels = Consensus(k, random_state=seed).fit_predict(labelings)
    # The unlabelled count as one more cluster, so that every score covers every object.
    inputs = [nmi(truth, labeling + 1) for labeling in labelings.T]
    return nmi(truth, labels + 1), max(inputs), np.mean(inputs)


def table1(folder, runs=10):
    """A frame with a row per data set: the means over the runs, beside the paper's."""
    rows = {}
    for name, (load, *protocol) in PROTOCOLS.items():
        X, truth = load(Path(folder))
        scores = [trial(X, truth, *protocol, seed) for seed in range(runs)]
        rows[name] = [*np.mean(scores, axis=0), *PAPER[name]]
    columns = pd.MultiIndex.from_product([["here", "paper"], ["consensus", "best", "average"]])
    return pd.DataFrame(list(rows.values()), list(rows), columns)


if __name__ == "__main__":
    if not os.environ.get("DMC_DATA"):
        sys.exit("Set DMC_DATA to the folder of public data sets.")
    print(table1(os.environ["DMC_DATA"]).to_string(float_format="{:.3f}".format))
