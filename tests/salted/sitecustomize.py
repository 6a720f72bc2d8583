"""Salts the hash from which the gate's noise is seeded, to show that no test passes by luck.

    SALT=1 PYTHONPATH=$PWD/tests/salted pytest

Python imports this file at start-up, so the salt also reaches the tests' commands and workers.
"""

import hashlib
import os
import sys

_SHA256, _SALT = hashlib.sha256, os.environ.get("SALT", "").encode()


def salted(data=b"", **options):
    noise = sys._getframe(1).f_globals.get("__name__") == "dmc_dask.privacy.blur"
    return _SHA256(_SALT + data if noise else data, **options)


hashlib.sha256 = salted
