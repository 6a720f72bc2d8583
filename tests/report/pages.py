"""Reading pages without a browser, and runs to make them from."""

from html.parser import HTMLParser

import numpy as np
import pandas as pd

from dmc_dask import DistributedMixture, Site
from dmc_dask.io.runs import Run

CENTRES = np.array([[0, 0, 0, 0], [9, 0, 0, 0], [40, 0, 9, 0]])


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.ids, self._parts = set(), set(), []
        self.feed(html)
        self.text = " ".join(" ".join(self._parts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.ids.add(dict(attributes).get("id"))

    def handle_data(self, data):
        if self.lasttag != "style":
            self._parts.append(data)


def report_of(fitted, folder):
    fitted.report(folder / "report.html", replace=True)
    return Page((folder / "report.html").read_text(encoding="utf-8"))


def records(n, seed, shares=None, columns="abcd"):
    rng = np.random.default_rng(seed)
    values = CENTRES[rng.choice(3, n, p=shares)] + rng.normal(size=(n, 4))
    return pd.DataFrame(values, columns=list(columns))


def fit(sites, k=3, **options):
    named = [Site(name, data) for name, data in sites.items()]
    return DistributedMixture(k, n_init=2, **{"n_virtual": 2000} | options).fit(named)


def as_run(fitted):
    return Run(fitted.model_, fitted.mean_model_, fitted.releases_, [], fitted.summary_)
