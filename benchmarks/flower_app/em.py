"""Gaussian EM as a Flower app, with its statistics summed by SecAgg+. `flower.py` runs it."""

import json
import time
from pathlib import Path

import numpy as np
from flwr.client import ClientApp, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import LegacyContext, ServerApp, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow


class Site(NumPyClient):
    def __init__(self, path):
        self.records = np.load(path)

    def fit(self, parameters, config):
        """The E-step, as means over the records, which SecAgg+ then weighs by their number."""
        weights, means, covariances = parameters
        records, n = self.records, len(self.records)
        roots = np.linalg.cholesky(covariances)
        white = (records - means[:, None]) @ np.linalg.inv(roots).mT
        offsets = np.log(weights) - np.log(roots.diagonal(0, 1, 2)).sum(axis=1)
        scores = offsets[:, None] - (white**2).sum(axis=2) / 2
        responsibilities = np.exp(scores - scores.max(axis=0))
        responsibilities /= responsibilities.sum(axis=0) * n
        second = (responsibilities[:, :, None] * records).mT @ records
        return [responsibilities.sum(axis=1), responsibilities @ records, second], n, {}


class Maximise(FedAvg):
    def __init__(self, **options):
        super().__init__(**options)
        self.ends = []

    def aggregate_fit(self, server_round, results, failures):
        assert not failures
        weights, first, second = parameters_to_ndarrays(results[0][1].parameters)
        means = first / weights[:, None]
        covariances = second / weights[:, None, None] - means[:, :, None] * means[:, None]
        covariances = (covariances + covariances.mT) / 2 + 1e-3 * np.eye(means.shape[1])
        self.ends.append(time.perf_counter())
        return ndarrays_to_parameters([weights, means, covariances]), {}


client = ClientApp(
    client_fn=lambda context: Site(context.node_config["records"]).to_client(),
    mods=[secaggplus_mod],
)
server = ServerApp()


@server.main()
def main(grid, context):
    folder, n_sites = Path(context.run_config["folder"]), context.run_config["sites"]
    with np.load(folder / "start.npz") as start:
        initial = ndarrays_to_parameters(list(start.values()))
    everyone = {"min_fit_clients": n_sites, "min_available_clients": n_sites}
    strategy = Maximise(fraction_evaluate=0, initial_parameters=initial, **everyone)
    config = ServerConfig(num_rounds=context.run_config["rounds"])
    masking = SecAggPlusWorkflow(num_shares=5, reconstruction_threshold=3, clipping_range=64.0)
    DefaultWorkflow(fit_workflow=masking)(grid, LegacyContext(context, config, strategy))
    (folder / "ends.json").write_text(json.dumps(strategy.ends))
