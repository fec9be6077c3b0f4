"""For the tests of the vLLM backend. Import `support.vllm.host` before anything of vLLM's."""

from stepgraph.tools.bench.peers.jobs import has_vllm

INSTALLED = has_vllm()
