import pytest
from hypothesis import HealthCheck, settings

import audionnx as ax

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def speech():
    return ax.load_audio(ax.data_path("speech.flac"))
