import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run each area's whole matrix, not only its sample")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared_data():
    """Checkpoints and text from other projects, which are kept beside the checkout and not in it."""
    folder = Path(os.environ.get("QRUNTIME_TEST_DATA") or Path(__file__).resolve().parents[2] / "shared")
    if not folder.is_dir():
        pytest.skip("there is no folder ../shared beside the checkout, or at QRUNTIME_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def distilgpt2():
    """The local folder of the one hub model that tests use."""
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "merges.txt", "model.safetensors"])
    except Exception as error:
        pytest.skip(f"distilbert/distilgpt2 cannot be downloaded: {error}")
