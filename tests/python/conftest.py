import os
import tempfile

import pytest

os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = os.path.join(
    tempfile.gettempdir(), "muster-hypothesis"
)
os.environ["MUSTER_TIMEOUT"] = "60"
os.environ["OMP_NUM_THREADS"] = "1"
# For the scripts in pytorch/, which ranks run.
os.environ["PYTHONPATH"] = os.path.dirname(__file__)

from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="module")
def trio():
    """Three replicas on two workers."""
    from replicas import Replicas

    with Replicas([1, 2]) as replicas:
        yield replicas
