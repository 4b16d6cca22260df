"""What plugins print under the CLI has no configured secret."""

import contextlib
import io
import os
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eval_pipeline.model.transcript import CREDENTIAL_MARK
from eval_pipeline.transport.scrubbed_stream import scrub_standard_error
from eval_pipeline_tests.support.cli import start_cli

SECRET = "sk-printed-0123456789"
PLUGIN = """
import logging, os, sys
from eval_pipeline import metric

KEY = os.environ["SHOP_API_KEY"]
print("import", KEY)

@metric("custom:noisy")
def score_noisily(sample):
    print("stdout", KEY)
    print("stderr", KEY, file=sys.stderr)
    sys.stdout.buffer.write(f"buffer {KEY}\\n".encode())
    logging.warning("log %s", KEY)
    return 1.0
"""


@given(st.integers(1, 30))
def test_secret_that_spans_writes_is_masked(chunk_size):
    os.environ["SHOP_API_KEY"] = SECRET
    text, output = f"sk-{SECRET} and sk-pr", io.StringIO()
    with contextlib.redirect_stderr(output), scrub_standard_error():
        for start in range(0, len(text), chunk_size):
            print(text[start : start + chunk_size], end="", file=sys.stderr, flush=True)
    assert output.getvalue() == f"sk-{CREDENTIAL_MARK} and sk-pr"


@pytest.mark.parametrize("worker_count", [1, 2])
def test_plugin_output_is_masked(worker_count):
    os.environ["SHOP_API_KEY"] = SECRET
    Path("plugin.py").write_text(PLUGIN)
    Path("cases.csv").write_text("input,response\na,b\nc,d\n")
    flags = "--plugin", "plugin.py", "--metrics", "custom:noisy", "--workers", worker_count
    process = start_cli("run", "cases.csv", *flags)
    out, err = process.communicate()
    assert process.returncode == 0, err
    assert SECRET not in out + err
    for source in "import", "stdout", "stderr", "buffer", "log":
        assert f"{source} {CREDENTIAL_MARK}" in err
