import dagster as dg
import pytest

# Private: Dagster has no public way to reset the load context between tests.
from dagster._core.definitions.definitions_load_context import DefinitionsLoadContext

NO_TELEMETRY = {"telemetry": {"enabled": False}}


@pytest.fixture(autouse=True)
def fresh_load_context(monkeypatch):
    """Dagster caches the last load's state in a global, assuming one job for each process."""
    monkeypatch.setattr(DefinitionsLoadContext, "_instance", None)


@pytest.fixture
def instance():
    with dg.DagsterInstance.ephemeral(settings=NO_TELEMETRY) as opened:
        yield opened


@pytest.fixture
def persistent_instance():
    """An instance on disk, for tests that open it from another context or process."""
    with dg.instance_for_test(NO_TELEMETRY) as opened:
        yield opened
