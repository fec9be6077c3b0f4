"""What an installed stepgraph does to a vLLM that does not choose it. `.ci/vllm` runs this."""

import sys

import pytest

from stepgraph.adapters import _vllm_plugin

from support.commands import python
from support.vllm import INSTALLED

LOADED = """
import sys
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

custom = AttentionBackendEnum.CUSTOM
load_general_plugins()
print("found", [(x.name, x.get_path()) for x in AttentionBackendEnum if x.is_overridden()])
print("found", [name for name in sys.modules if name.lstrip("_").startswith("stepgraph")])

register_backend(custom, "another.Backend")
sys.modules["_stepgraph_vllm"].register()
print("found", custom.get_path())
"""


@pytest.mark.slow
@pytest.mark.skipif(not INSTALLED, reason="vLLM is not installed")
def test_it_takes_only_a_free_name_and_imports_nothing_of_stepgraph():
    lines = python(LOADED).out.splitlines()
    assert [line for line in lines if line.startswith("found")] == [
        f"found [('CUSTOM', '{_vllm_plugin.BACKEND}')]",
        "found ['_stepgraph_vllm']",
        "found another.Backend",
    ]


def test_a_vllm_with_no_registry_still_starts(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.backends.registry", None)
    assert _vllm_plugin.register() is None
