import os
import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def tools():
    """Where .ci/tools installs."""
    return Path(os.environ.get("DMC_TOOLS") or Path.home() / ".cache/dmc-tools")


@pytest.fixture(scope="session")
def program(tools):
    """Finds a program, or skips the test."""
    path = os.pathsep.join([os.environ["PATH"], "/usr/sbin", str(tools / "bin")])
    return lambda name: shutil.which(name, path=path) or pytest.skip(f"run .ci/tools for {name}")
