"""A framework that is too old is refused at once, and not in the middle of a backward pass."""

import sys
import types

import pytest

import ti_adstack


@pytest.mark.parametrize(("package", "version"), [("torch", "2.4.1+cu121"), ("jax", "0.6.0")])
def test_an_old_framework_is_refused(package, version, monkeypatch):
    monkeypatch.setitem(sys.modules, package, types.SimpleNamespace(__version__=version))
    with pytest.raises(ti_adstack.AdstackError, match="or later, and this is"):
        getattr(ti_adstack, f"{package}_function")(print)
