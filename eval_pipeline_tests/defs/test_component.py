"""The Dagster Component, in a project with the layout that `create-dagster` generates."""

import contextlib
import importlib
import re
import sys
import tomllib
from pathlib import Path

import dagster as dg
import pytest
import yaml

from eval_pipeline.definitions import EvalPipelineComponent, build_definitions
from eval_pipeline.store import Store
from eval_pipeline_tests.defs.launching import QUIET_RUN_CONFIG
from eval_pipeline_tests.support.cli import cli

ROOT = Path(__file__).parents[2]
GUIDE = ROOT / "docs/how-to/add-to-a-dg-project.md"
[GUIDE_YAML] = re.findall(r"^```yaml\n(.*?)^```", GUIDE.read_text(), re.S | re.M)
COMPONENT_TYPE = yaml.safe_load(GUIDE_YAML)["type"]
ENTRY = {"files": "cases.csv", "agent": "agent.py:answer"}
PROJECT_SETTINGS = """
[tool.dg]
directory_type = "project"
[tool.dg.project]
root_module = "team_project"
"""


@pytest.fixture(autouse=True)
def dg_project(monkeypatch):
    Path("pyproject.toml").write_text(PROJECT_SETTINGS)
    Path("src/team_project/defs").mkdir(parents=True)
    for package in "team_project", "team_project/defs":
        Path("src", package, "__init__.py").touch()
    monkeypatch.syspath_prepend(Path("src").absolute())
    yield
    for name in "team_project", "team_project.defs":
        sys.modules.pop(name, None)


def write_components(name, *attributes):
    directory = Path("src/team_project/defs", name).absolute()
    directory.mkdir(parents=True)
    with contextlib.chdir(directory):
        assert cli("init").code == 0
    documents = [{"type": COMPONENT_TYPE, "attributes": each} for each in attributes]
    (directory / "defs.yaml").write_text(yaml.safe_dump_all(documents))
    return directory


def load_project():
    return dg.load_from_defs_folder(path_within_project=Path.cwd())


def run_job(definitions, name, instance):
    return definitions.resolve_job_def(name).execute_in_process(QUIET_RUN_CONFIG, instance)


def test_entry_point_exposes_documented_type():
    entry_points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    [module] = entry_points["dagster_dg_cli.registry_modules"].values()
    assert f"{module}.EvalPipelineComponent" == COMPONENT_TYPE
    assert importlib.import_module(module).EvalPipelineComponent is EvalPipelineComponent


def test_guide_example_defines_schedule_and_passing_job(instance):
    (write_components("support") / "defs.yaml").write_text(GUIDE_YAML)
    definitions = load_project()
    assert [schedule.job_name for schedule in definitions.schedules] == ["support_job"]
    assert run_job(definitions, "support_job", instance).success


def test_components_keep_separate_stores_sensors_and_errors(instance):
    def build_attributes(name):
        return {"suites": [ENTRY | {"name": name}, "missing.yaml"], "store": f"{name}-store"}

    first = write_components("first", build_attributes("a"), build_attributes("b"))
    second = write_components("nested/second", build_attributes("c"))
    definitions = dg.Definitions.merge(load_project(), build_definitions("missing.yaml"))
    dg.Definitions.validate_loadable(definitions)

    suffixes = {"", "__first", "__first__1", "__nested__second"}
    sensor_names = {sensor.name for sensor in definitions.sensors}
    assert sensor_names == {
        name + suffix
        for name in ("evaluations_in_store", "report_load_errors")
        for suffix in suffixes
    }
    asset_keys = set(definitions.resolve_all_asset_keys())
    assert {dg.AssetKey(f"suites_not_loaded{suffix}") for suffix in suffixes} <= asset_keys
    for name, directory in ("b", first), ("c", second):
        assert run_job(definitions, f"{name}_job", instance).success
        store = Store(str(directory / f"{name}-store"))
        assert [store.get(id).suite.name for id in store.list_ids()] == [name]

    sensor = definitions.resolve_sensor_def("evaluations_in_store__first__1")
    with dg.build_sensor_context(instance, resources=definitions.resources) as context:
        assert sensor.evaluate_tick(context).skip_message == "New evaluations in the store: 1."


@pytest.mark.parametrize(
    ("suites", "expected_message"),
    [([], "suites: is empty"), ([ENTRY | {"pass_treshold": 1}], "pass_treshold")],
)
def test_validation_rejects_invalid_suites(suites, expected_message, monkeypatch):
    monkeypatch.setenv("DAGSTER_IS_DEFS_VALIDATION_CLI", "1")
    write_components("support", {"suites": suites})
    with pytest.raises(Exception, match="support") as raised:
        load_project()
    assert expected_message in str(raised.value.__cause__)
