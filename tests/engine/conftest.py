import pytest

from qruntime._engine.drafting import Drafter


@pytest.fixture(autouse=True)
def _untimed(monkeypatch):
    """The drafter keeps its first estimates of the costs, so that no test depends on the clock."""
    monkeypatch.setattr(Drafter, "record_step", lambda *_: None)
