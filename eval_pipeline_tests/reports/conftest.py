import contextlib

import pytest
from playwright.sync_api import expect

from eval_pipeline_tests.support.browser import launch_chromium


@pytest.fixture(scope="module")
def open_report(pages):
    """Open one of the module's `pages`, which are built before Playwright's event loop starts."""
    expect.set_options(timeout=30_000)  # for a loaded machine
    with launch_chromium() as browser:

        @contextlib.contextmanager
        def open_page(name, fragment="", **options):
            url, unexpected_events = pages[name].as_uri(), []
            with browser.new_context(**options) as context:
                page = context.new_page()
                page.on("pageerror", unexpected_events.append)
                # Content Security Policy violations are logged here.
                page.on("console", unexpected_events.append)
                page.on(
                    "dialog", lambda dialog: (unexpected_events.append(dialog), dialog.dismiss())
                )
                page.on(
                    "request",
                    lambda request: (
                        request.url.startswith(url) or unexpected_events.append(request)
                    ),
                )
                page.goto(url + fragment)
                yield page
            assert not unexpected_events

        yield open_page
