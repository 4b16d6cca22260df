"""The compiled templates' cache never changes or prevents a report."""

import tempfile
from pathlib import Path

import jinja2

from eval_pipeline.reports.template_cache import open_template_cache


def render_source(source):
    loader = jinja2.DictLoader({"page": source})
    environment = jinja2.Environment(loader=loader, bytecode_cache=open_template_cache())
    return environment.get_template("page").render(value=1)


def test_an_edited_template_or_a_truncated_cache_file_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert render_source("a{{ value }}") == "a1"
    assert render_source("b{{ value }}") == "b1"
    [path] = tmp_path.glob("*/eval-pipeline-*")
    content = path.read_bytes()
    for length in range(0, len(content), 7):
        path.write_bytes(content[:length])
        assert render_source("b{{ value }}") == "b1"


def test_templates_render_without_a_temporary_directory(monkeypatch):
    Path("file").touch()
    monkeypatch.setattr(tempfile, "tempdir", "file")
    assert render_source("a{{ value }}") == "a1"
