import pytest

from eval_pipeline import InputError
from eval_pipeline.transport.secrets import conceal_secrets, mask_references, redact_secrets, reveal


def make_settings(first, second):
    return {"servers": [{"api_key": first, "name": "a"}], "mirrors": [second, "http://h"], "n": 1}


def test_nested_secrets_are_concealed_and_revealed():
    original = make_settings("first-secret-value", "postgresql://me:second-secret@h/db")
    concealed = conceal_secrets(original, "file")
    assert "secret-value" not in str(concealed) and "second-secret" not in str(concealed)
    assert reveal(concealed) == original
    assert (
        mask_references(concealed)
        == redact_secrets(original)
        == make_settings(*["[credential removed]"] * 2)
    )


def test_reference_from_another_process_raises_input_error():
    with pytest.raises(InputError, match=r"elsewhere\.token is a secret"):
        reveal({"token": {"$secret": "elsewhere.token"}})
