"""What the benchmarks share."""

import os
import time
from pathlib import Path

import numpy as np


def data_folder():
    if not os.environ.get("DMC_DATA"):
        raise SystemExit("Set DMC_DATA to the folder of public data sets.")
    return Path(os.environ["DMC_DATA"])


def seconds(function, repeats=3):
    """The shortest wall time of several calls, which leaves out compilation."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def seconds_per_iteration(fit, few=2, many=8, repeats=3):
    """fit(n) runs n EM iterations; the difference cancels the cost of starting."""
    return (seconds(lambda: fit(many), repeats) - seconds(lambda: fit(few), repeats)) / (many - few)


def geometric_mean(values):
    return float(np.exp(np.mean(np.log(values))))
