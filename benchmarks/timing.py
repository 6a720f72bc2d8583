"""What the benchmarks share."""

import os
import time
from pathlib import Path

import numpy as np


def data_folder():
    if not os.environ.get("DMC_DATA"):
        raise SystemExit("Set DMC_DATA to the folder of public data sets.")
    return Path(os.environ["DMC_DATA"])


def seconds(function, repeats=3, clock=time.perf_counter):
    """The shortest time of several calls, which leaves out compilation."""
    times = []
    for _ in range(repeats):
        start = clock()
        function()
        times.append(clock() - start)
    return min(times)


def seconds_per_iteration(fit, few=2, many=8, repeats=3, clock=time.perf_counter):
    """fit(n) runs n EM iterations; the difference cancels the cost of starting."""
    longer = seconds(lambda: fit(many), repeats, clock)
    return (longer - seconds(lambda: fit(few), repeats, clock)) / (many - few)


def geometric_mean(values):
    return float(np.exp(np.mean(np.log(values))))
