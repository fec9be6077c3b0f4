"""vLLM's own part of an MLA layer, for 0.26 with no GPU, which has only FlashAttention for it."""

import torch
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from support.tensors import attend


class WholePrompts(MLAPrefillBackend):
    @staticmethod
    def get_name():
        return "FLASH_ATTN"

    def run_prefill_new_tokens(self, q, k, v, return_softmax_lse, **_):
        counts = self._prefill_metadata.query_start_loc.diff().tolist()
        rows = zip(*(x.split(counts) for x in (q, k, v)), strict=True)
        return torch.cat([attend(*row, scale=self.scale)[0] for row in rows]).to(q.dtype)

    def run_prefill_context_chunk(self, *_, **__):
        raise NotImplementedError("gathering a prompt's earlier chunks takes vLLM's CUDA kernels")
