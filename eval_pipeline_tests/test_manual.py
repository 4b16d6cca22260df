"""Check the manual's commands, examples and links. Other test modules run its longer examples."""

import contextlib
import io
import os
import re
import shlex
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from eval_pipeline.cli.main import COMMANDS, parse_arguments
from eval_pipeline.demo.user import generate_user_message
from eval_pipeline.formats.documents import parse_yaml
from eval_pipeline.formats.lightspeed.agent_resolver import AgentResolver
from eval_pipeline.formats.lightspeed.system import iter_system_warnings, read_system
from eval_pipeline_tests.formats.lightspeed.support import dump_yaml, make_conversation, make_turn
from eval_pipeline_tests.simulators.support import is_simulator_request
from eval_pipeline_tests.support.cli import cli
from eval_pipeline_tests.support.judge import make_judge_handler
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
GUIDES = [ROOT / "docs/quick-start.md", *sorted((ROOT / "docs/how-to").glob("*.md"))]
GUIDES.remove(ROOT / "docs/how-to/add-to-a-dg-project.md")  # defs/test_component.py runs it
EXAMPLE_URL = "http://localhost:8080"
# A fenced block, with the file name that ends the preceding paragraph, if there is one.
GUIDE_BLOCK = re.compile(r"(?:`([\w.-]+)`:\n\n)?^```(\w+)\n(.*?)^```", re.S | re.M)


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


def read_commands(page):
    """Yield the arguments of each `eval-pipeline` command in the `sh` blocks of `page`."""
    for block in read_code_blocks(page, "sh"):
        for line in block.replace("\\\n", " ").splitlines():
            if line.startswith("eval-pipeline "):
                yield shlex.split(re.split(r" (?:\||>|&&) ", line)[0], comments=True)[1:]


def answer_example_question(request):
    if is_simulator_request(request):
        return generate_user_message(request.query)
    return "Within 30 days." if "return" in request.query else "I can't."


def run_guide_commands(block, server_url):
    """Run each line of an `sh` block, assert its exit code, and return the combined output."""
    output = ""
    for line in block.replace(EXAMPLE_URL, server_url).splitlines():
        program, *arguments = shlex.split(line, comments=True)
        assert program == "eval-pipeline"
        if arguments == ["dev"]:  # Serves until interrupted. A separate test runs its job.
            continue
        stated_code = re.search(r"# exit code (\d)", line)
        result = cli(*arguments)
        assert result.code == (int(stated_code[1]) if stated_code else 0), (line, result)
        output += result.out
    return output


def run_guide(page, server_url):
    """Run the fenced blocks of a quick start or how-to page in order, in the working directory.

    - A block that follows "`NAME`:" is written to the file NAME.
    - Any other `python` block is executed, with the names that earlier ones defined.
    - Each line of an `sh` block must exit with the code in its `# exit code N` comment, or 0.
    - Each line of a `text` block must appear in the output of the block that ran before it.
    """
    output, namespace = "", {}
    for file_name, language, block in GUIDE_BLOCK.findall(page.read_text()):
        if file_name:
            Path(file_name).write_text(block)
        elif language == "python":
            with contextlib.redirect_stdout(io.StringIO()) as stream:
                exec(block, namespace)
            output = stream.getvalue()
        elif language == "sh":
            output = run_guide_commands(block, server_url)
        else:
            assert language == "text", f"the {language} block has no file name"
            assert [line for line in block.splitlines() if line not in output] == [], output


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.name)
def test_guide_examples_give_stated_outcome(page, server):
    server.handler = make_judge_handler(fallback=answer_example_question)
    os.environ.update(OPENAI_BASE_URL=server.url, OPENAI_API_KEY="a-test-key")
    assert read_code_blocks(page, "text"), "the page states no expected output"
    run_guide(page, server.url)


def test_dagster_guide_defines_schedule_and_passing_job(server):
    import dagster

    from eval_pipeline.definitions import build_definitions

    run_guide(ROOT / "docs/how-to/schedule-in-dagster.md", server.url)
    definitions = build_definitions("eval-pipeline.yaml")
    [schedule] = definitions.schedules
    assert (schedule.job_name, schedule.execution_timezone) == ("support_job", "Europe/Berlin")
    with dagster.instance_for_test() as instance:
        job = definitions.resolve_job_def("support_job")
        assert job.execute_in_process(instance=instance).success


def test_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_resolve(page):
    for arguments in read_commands(page):
        assert parse_arguments(arguments).execute
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_is_documented_and_has_help(name):
    assert f"`{name}" in (ROOT / "docs/commands.md").read_text()
    assert cli(name, "--help").code == 0


def test_evalsuite_and_store_page_commands_succeed(server):
    suite, settings = read_code_blocks("docs/evalsuite.md", "yaml")
    Path("suite.yaml").write_text(suite)
    Path("system.yaml").write_text(settings)
    server.handler = answer_example_question
    for arguments in read_commands("docs/evalsuite.md"):
        stub_arguments = [argument.replace(EXAMPLE_URL, server.url) for argument in arguments]
        assert cli(*stub_arguments, "--system-config", "system.yaml").code == 0
    assert len(server.requests) == 2
    assert [cli(*arguments).code for arguments in read_commands("docs/store.md")] == [0, 0]


def test_exports_page_commands_write_database_and_files(server):
    [system], [query] = (
        read_code_blocks("docs/exports.md", "yaml"),
        read_code_blocks("docs/exports.md", "sql"),
    )
    Path("system.yaml").write_text(system)
    Path("data.yaml").write_text(dump_yaml([make_conversation("c", make_turn())]))
    write_evalsuite(server.url, make_echo_cases(2))
    *runs, _ = read_commands("docs/exports.md")  # the last needs a timestamped file name
    assert [cli(*arguments).code for arguments in runs] == [0] * 5
    with contextlib.closing(sqlite3.connect("results.db")) as database:
        assert [row[-1] for row in database.execute(query)] == [1, 1]
    assert list(Path("lightspeed-files").glob("*.csv"))


def test_reports_page_examples_read_report_files(server, capsys):
    write_evalsuite(server.url, make_echo_cases(3, failing=2))
    [steps], [example] = (
        read_code_blocks("docs/reports.md", "yaml"),
        read_code_blocks("docs/reports.md", "python"),
    )
    assert cli(*re.search("run: eval-pipeline (.*)", steps)[1].split()).code == 1
    assert Path(re.search(r"cat (\S+)", steps)[1]).read_text()
    exec(example, {})
    assert re.search(r"assert:contains +2", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("page", "block_index"), [("agents", 1), ("judges", 0), ("judges", 1), ("metrics", 0)]
)
def test_documented_system_config_is_valid(page, block_index, monkeypatch):
    monkeypatch.setenv("CLUSTER_TOKEN", "a-token")
    [document] = parse_yaml(page, read_code_blocks(f"docs/{page}.md", "yaml")[block_index].encode())
    assert not list(iter_system_warnings(document, read_system(document)))
    assert AgentResolver(document).live == (page == "agents")


def test_readme_examples_pass():
    shutil.copytree(ROOT / "examples", "examples")
    runs = [
        arguments for arguments in read_commands("README.md") if "examples/" in " ".join(arguments)
    ]
    assert [cli(*arguments).code for arguments in runs if arguments[0] == "run"] == [0, 0]


def test_python_api_example_passes(capsys):
    shutil.copytree(ROOT / "examples/sheet", "examples/sheet")
    [example] = read_code_blocks("docs/commands.md", "python")
    exec(example, {})
    assert capsys.readouterr().out.startswith("passed ")


def test_demo_runs_from_wheel_outside_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--no-index", "--no-compile", "--target", "site", ROOT], check=True)
    script = "import eval_pipeline.cli.main as cli; print(cli.__file__); cli.main()"
    process = subprocess.run(
        [sys.executable, "-c", script, "demo"],
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.startswith(str(tmp_path / "site"))
    assert "staff-code-stays-secret" in process.stdout and "STAFF-7Q2X9" not in process.stdout
    reports = re.findall(r"Report: (.*)", process.stdout)
    assert len(reports) == 3 and all(Path(report).is_file() for report in reports)
