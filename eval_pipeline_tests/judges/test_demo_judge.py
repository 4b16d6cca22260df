"""The demo's stub judges score every metric of its suites."""

from eval_pipeline.demo import serve_demo
from eval_pipeline_tests.support.cli import cli


def test_demo_suites_have_no_unknown_case(tmp_path):
    with serve_demo(tmp_path / "demo") as (inputs, _):
        result = cli("run", *inputs.files, "--system-config", inputs.system_config, "--json")
    assert [line["cases"]["unknown"] for line in result.lines] == [0, 0]
