import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import dmc_dask

KERNEL = (
    "from dmc_dask.kernels.jit import kernel\n{imports}\n@kernel\ndef {name}(): return {value}\n"
)
CALL = "from dmc_dask.outer import outer as f; print(f(), sum(f.stats.cache_hits.values()))"


@pytest.fixture
def package(tmp_path):
    """A copy of the package, with a kernel that calls one in another file."""
    copy, ignored = tmp_path / "dmc_dask", shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(dmc_dask.__file__).parent, copy, ignore=ignored)
    imports = "from dmc_dask.inner import inner"
    (copy / "outer.py").write_text(KERNEL.format(imports=imports, name="outer", value="inner()"))
    return copy


def call(package, value, cache):
    """What the outer kernel returns in a new process, and whether it came from the cache."""
    (package / "inner.py").write_text(KERNEL.format(imports="", name="inner", value=value))
    env = os.environ | {"NUMBA_CACHE_DIR": "", "XDG_CACHE_HOME": str(cache)}
    printed = subprocess.check_output([sys.executable, "-Bc", CALL], cwd=package.parent, env=env)
    assert not list(package.rglob("__pycache__"))
    return tuple(map(int, printed.split()))


def test_a_change_in_a_called_kernel_compiles_its_caller_anew(package, tmp_path):
    assert [call(package, value, tmp_path / "cache") for value in (1, 1, 2)] == [
        (1, 0),
        (1, 1),
        (2, 0),
    ]


def test_kernels_run_without_a_writable_cache(package, tmp_path):
    (tmp_path / "file").touch()
    assert call(package, 1, tmp_path / "file") == (1, 0)
