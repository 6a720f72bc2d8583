"""Reading pages without a browser, and runs to make them from."""

from html.parser import HTMLParser

import numpy as np
import pandas as pd

from dmc_dask import DistributedMixture, Site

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
    return fitted._run()


def trial(n, seed):
    """Records, with outcomes that depend on their cluster."""
    frame, rng = records(n, seed), np.random.default_rng([1, seed])
    risk = 0.2 + 0.3 * np.digitize(frame["a"], [4.5, 25])
    days = rng.exponential(100 / risk).round() + 1
    return frame.assign(
        sick=(rng.random(n) < risk) * 1,
        days=np.minimum(days, 180),
        died=(days <= 180) * 1,
        arm=rng.integers(2, size=n),
    )
