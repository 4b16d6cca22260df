"""The Hugging Face client against a stub hub server."""

import hashlib

import huggingface_hub
import pytest
from aiohttp import web

from eval_pipeline.judges import local
from eval_pipeline_tests.support.loopback import restrict_to_loopback

FILES = "tokenizer.json", "onnx/model.onnx", "1_Pooling/config.json"
COMMIT = "a" * 40


def test_interrupted_download_completes_on_the_next_call(server, monkeypatch, tmp_path):
    failing_files = {FILES[-1]}

    def handle_hub_request(request):
        if request.path.startswith("/api/"):
            return {"id": "a/b", "sha": COMMIT, "siblings": [{"rfilename": f} for f in FILES]}
        name = request.path.partition(f"{COMMIT}/")[2]
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(name.encode()).hexdigest()}
        if name in failing_files and request.raw.method == "GET":
            return 400
        return web.Response(text="{}", headers=headers)

    server.handler, download = handle_hub_request, huggingface_hub.snapshot_download
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(
        huggingface_hub,
        "snapshot_download",
        lambda *names, **options: download(*names, **options, endpoint=server.url, token=False),
    )
    with restrict_to_loopback(lambda contact: None):
        with pytest.raises(huggingface_hub.errors.HfHubHTTPError):
            local._download_model("a/b")
        failing_files.clear()
        directory = local._download_model("a/b")
        assert all((directory / name).is_file() for name in FILES)
        server.requests.clear()
        assert (local._download_model("a/b"), server.requests) == (directory, [])
