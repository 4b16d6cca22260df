import os
import ssl

import pytest
import trustme

from eval_pipeline_tests.support.loopback import restrict_to_loopback
from eval_pipeline_tests.support.server import StubServer

_PROVIDER_PREFIXES = "AZURE_ GOOGLE_ GEMINI_ VERTEX WATSONX_ HOSTED_VLLM_ OLLAMA_ GROQ_ TOGETHER"


@pytest.fixture(autouse=True)
def loopback_only_network(request, isolated_directory_and_environment):
    """Fail the test if a provider's library contacts a host other than loopback."""
    for name in [name for name in os.environ if name.startswith(tuple(_PROVIDER_PREFIXES.split()))]:
        del os.environ[name]
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # native code bypasses the audit hook
    if request.node.get_closest_marker("real_model"):  # these download their models
        yield
        return
    contacted = set()
    with restrict_to_loopback(contacted.add):
        yield
    assert all(isinstance(port, int) for port in contacted), contacted


@pytest.fixture
def tls_server(tmp_path):
    """An HTTPS stub server. `.certificate` is the path of its private CA certificate."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "judge.pem")
    with StubServer(context) as server:
        server.certificate = str(tmp_path / "judge.pem")
        yield server
