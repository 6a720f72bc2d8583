"""Topics of Reuters newswire held by five archives, none of which shares a document.

    DMC_DATA=path/to/data python examples/text.py

The data are re0, which G. Karypis prepared for CLUTO from Reuters-21578 (Reuters, Carnegie Group
and D. Lewis). The topics are those of its indexers.
"""

import os
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, load_npz

from dmc_dask import DistributedMixture, Mixture, VonMisesFisher
from dmc_dask.metrics import nmi

if "DMC_DATA" not in os.environ:
    raise SystemExit("Set DMC_DATA to the folder of public data sets.")
folder = Path(os.environ["DMC_DATA"]) / "re0"
counts = csr_array(load_npz(folder / "counts.npz"))
terms = (folder / "original" / "re0.mat.clabel").read_text().split()
topics = pd.read_csv(folder / "labels.csv")["topic"]

archive = np.random.default_rng(0).integers(5, size=len(topics))
family = VonMisesFisher(tfidf=True)
fitted = DistributedMixture(13, family).fit([counts[archive == i] for i in range(5)])
labels, model = fitted.predict(counts), fitted.model_

print("share  indexers' commonest topic  terms that set the cluster apart")
for cluster, traits in enumerate(family.profile(model.components, model.weights, model.schema)):
    # A sparse matrix has no column names, so its columns are called x0, x1, ...
    words = " ".join(terms[int(trait.name[1:])] for trait in traits)
    commonest = "/".join(topics[labels == cluster].mode())
    print(f"{model.weights[cluster]:5.0%}  {commonest:25}  {words}")

pooled = Mixture(13, family).fit_predict(counts)
for title, found in {"across the sites": labels, "pooled": pooled}.items():
    print(f"NMI with the topics, {title}: {nmi(topics, found):.2f}")
