"""Paths from school to work in Northern Ireland, from five regions that keep their own records.

    DMC_DATA=path/to/data python examples/life_courses.py

The data are mvad (McVicar and Anyadike-Danes, 2002): what 712 young people did in each of the
72 months after compulsory school.
"""

import os
from pathlib import Path

import numpy as np
import pandas as pd

from dmc_dask import CategoricalHMM, DistributedMixture, Site

if not os.environ.get("DMC_DATA"):
    raise SystemExit("Set DMC_DATA to the folder that holds mvad/.")
folder = Path(os.environ["DMC_DATA"]) / "mvad"
courses = pd.read_csv(folder / "mvad.csv").groupby("sequence")["symbol"].agg(list)
regions = pd.read_csv(folder / "covariates.csv", index_col="sequence")["site"]
sites = [Site(region, list(own)) for region, own in courses.groupby(regions)]

# One state for each of the six activities.
fitted = DistributedMixture(4, CategoricalHMM(n_states=6)).fit(sites)

# All that follows comes from the model and the releases: it shows no real person's course.
NAMES = {"FE": "further education", "HE": "higher education"}
simulated, labels = fitted.sample(4000)
for j, weight in enumerate(fitted.weights_):
    print(f"\nCluster {j}: {weight:.0%} of young people")
    for year in range(6):
        months = [simulated[i][12 * year : 12 * year + 12] for i in np.flatnonzero(labels == j)]
        shares = pd.Series(np.concatenate(months)).value_counts(normalize=True)
        main = [f"{NAMES.get(name, name)} {share:.0%}" for name, share in shares[:3].items()]
        print(f"  year {year + 1}: {', '.join(main)}")
    by_region = fitted.summary_["sites"].items()
    found = ", ".join(f"{name} {site['cluster_shares'][j]:.0%}" for name, site in by_region)
    print(f"  share of each region: {found}")
