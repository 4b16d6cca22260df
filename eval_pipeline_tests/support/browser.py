"""Headless Chromium: the one on PATH, or else Playwright's own download."""

import contextlib
import shutil
import subprocess
import sys

from playwright.sync_api import sync_playwright

from eval_pipeline_tests.support.programs import acquire_process_lock

_EXECUTABLE_NAMES = "chromium", "chromium-browser", "google-chrome"
_LOOPBACK_ONLY_FLAG = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"


@contextlib.contextmanager
def launch_chromium():
    """Yield a Playwright browser.

    Playwright occupies this thread's event loop, so run evaluations before entering.
    """
    path = next(filter(None, map(shutil.which, _EXECUTABLE_NAMES)), None)
    if path is None:
        with acquire_process_lock("chromium"):
            subprocess.run([sys.executable, "-m", "playwright", "install", "chromium"], check=True)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=path, args=["--disable-gpu", "--disable-quic", _LOOPBACK_ONLY_FLAG]
        )
        yield browser
        browser.close()
