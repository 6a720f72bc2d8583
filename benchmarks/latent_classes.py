"""A latent class analysis of the International Stroke Trial, beside StepMix with ten starts.

    DMC_DATA=... PYTHONPATH=. python benchmarks/latent_classes.py

There are 19,435 patients, three numbers, nine categories and four classes. StepMix and `Mixture`
get the pooled records, and `DistributedMixture` the 466 hospitals. All have one thread.
"""

import time
import warnings

import pandas as pd
from stepmix.stepmix import StepMix
from stepmix.utils import get_mixed_descriptor
from threadpoolctl import threadpool_limits
from timing import data_folder, seconds

from dmc_dask import DistributedMixture, Mixture, Tabular
from tests.centres import ist_stroke

TOLERANCE = 1e-5  # of the mean log-likelihood; StepMix's default is 1e-10


def main():
    frame, hospitals, same_model, k = ist_stroke(data_folder())
    levels = list(frame.select_dtypes(exclude="number"))
    coded, description = get_mixed_descriptor(
        frame.assign(**{name: pd.factorize(frame[name])[0] for name in levels}),
        gaussian_diag=list(frame.columns.difference(levels)),
        categorical=levels,
    )
    theirs = {"measurement": description, "n_init": 10, "random_state": 0, "progress_bar": 0}
    peers = []
    for title, stop in ("StepMix", {}), (f"StepMix, abs_tol={TOLERANCE}", {"abs_tol": TOLERANCE}):
        peer = StepMix(k, **theirs, **stop)
        peers.append(seconds(lambda peer=peer: peer.fit(coded), 1, time.process_time))
        print(f"{title:36} {peers[-1]:6.2f} s  {peer.score(coded):.4f}", flush=True)

    pooled = Mixture(k, same_model, n_init=10, tol=TOLERANCE)
    federated = DistributedMixture(k, Tabular(levels))
    federated.fit(hospitals[:6])  # This loads the kernels.
    for title, ours, given, repeats in [
        (f"Mixture, n_init=10, tol={TOLERANCE}", pooled, frame, 3),
        ("466 hospitals, default, with tables", federated, hospitals, 1),
    ]:
        own = seconds(lambda ours=ours, given=given: ours.fit(given), repeats, time.process_time)
        ratios = " and ".join(f"{peer / own:.2f}" for peer in peers)
        print(f"{title:36} {own:6.2f} s  {ours.score(frame):.4f}  {ratios} times as fast")
    print(f"{federated.summary_['rounds']['exchanges']} exchanges. All times are processor times.")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with threadpool_limits(1):
        main()
