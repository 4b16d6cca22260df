"""Editors, `help()` and documentation tools can read the signatures of the public API."""

import inspect

import pytest

import eval_pipeline


@pytest.mark.parametrize("name", dir(eval_pipeline))
def test_public_name_has_a_signature(name):
    value = getattr(eval_pipeline, name)
    is_exception = inspect.isclass(value) and issubclass(value, Exception)
    assert inspect.signature(value.__init__ if is_exception else value).parameters
