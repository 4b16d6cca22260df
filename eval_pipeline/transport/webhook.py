"""Posting text to a Slack-compatible incoming webhook, whose URL is a secret."""

import http.client
import json
import re
import urllib.error
import urllib.request

from eval_pipeline.model import EvalPipelineError
from eval_pipeline.model.text import sanitize_line

TIMEOUT_SECONDS = 10
_ZERO_WIDTH_SPACE = "\u200b"
# Slack has escapes for only three characters. The other markers become similar characters.
_REPLACEMENTS = str.maketrans(
    {"&": "&amp;", "<": "&lt;", ">": "&gt;", "*": "\u2217", "`": "\u2035", "~": "\u223c"}
)
_EMPHASIS_UNDERSCORE = re.compile(r"(?<![^\W_])_|_(?![^\W_])")
# Mentions, channel names, URLs and Markdown links, which Mattermost parses in plain text.
_LINK_START = re.compile(r"[@#](?=\w)|:(?=//)|\](?=\()|www(?=\.)", re.IGNORECASE)


class WebhookError(EvalPipelineError):
    """The webhook did not accept a message. The error's text has no part of the URL."""


class _NoRedirectHandler(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *args: object, **kwargs: object) -> None:
        """Refuse: urllib would follow with a GET, whose success would count as delivery."""


def escape_slack_text(text: str) -> str:
    """Return `text` as one line that has no mention, link or formatting."""
    line = _LINK_START.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", sanitize_line(text))
    return _EMPHASIS_UNDERSCORE.sub("\uff3f", line).translate(_REPLACEMENTS)


def post_message(url: str, text: str) -> None:
    """Send one request with `text`, in which `escape_slack_text` has escaped every variable part.

    It uses urllib, because httpx logs the URL of each request.

    Raises:
        WebhookError: `url` is invalid, the request failed, or the status was not 2xx.
    """
    if not url.startswith(("https://", "http://")):
        raise WebhookError("the URL must start with https:// or http://")
    body = json.dumps({"text": text, "unfurl_links": False}).encode()
    try:
        request = urllib.request.Request(url, body, {"content-type": "application/json"})
        urllib.request.build_opener(_NoRedirectHandler).open(request, None, TIMEOUT_SECONDS).close()
        return
    except urllib.error.HTTPError as error:
        error.close()
        message = f"the webhook returned HTTP {error.code}"
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        message = f"the request to the webhook failed with {type(cause).__name__}"
    # Raised outside the handlers: Dagster stores an exception's context, which may quote the URL.
    raise WebhookError(message)
