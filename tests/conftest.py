import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def reference():
    """The folder of published data and oracle checkpoints, which the project does not ship."""
    if not os.environ.get("ICOT_PERF_REFERENCE"):
        pytest.skip("ICOT_PERF_REFERENCE is unset")
    return Path(os.environ["ICOT_PERF_REFERENCE"]).resolve()
