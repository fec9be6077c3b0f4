"""vLLM's attention layers with no engine around them, so that a test writes each step itself."""

import contextlib
import types

from support.vllm.host import DEVICE

# isort: split
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import CommonAttentionMetadata

from support.causal_lms import small_model
from support.tensors import DIM, HEADS, KV_HEADS, PAGE_SIZE, integers, random, torch
from support.vllm.engine import import_model

ROWS, COLUMNS, STEP_TOKENS = 4, 4, 64


def configuration(folder, **options):
    small_model("llama").save_pretrained(folder)
    import_model(folder)
    limits = {"max_num_seqs": ROWS, "max_num_batched_tokens": STEP_TOKENS}
    sizes = {"block_size": PAGE_SIZE, "max_model_len": COLUMNS * PAGE_SIZE}
    usual = {"attention_backend": "CUSTOM", "dtype": "bfloat16", "enforce_eager": True}
    options = usual | limits | sizes | options
    return EngineArgs(str(folder), skip_tokenizer_init=True, **options).create_engine_config()


@contextlib.contextmanager
def building(config):
    """As vLLM builds a model. Its own way to set the type does not undo that after an error."""
    usual = torch.get_default_dtype()
    torch.set_default_dtype(config.model_config.dtype)
    try:
        with set_current_vllm_config(config), torch.device(DEVICE):
            yield
    finally:
        torch.set_default_dtype(usual)


def add_layer(config, kind=Attention, head_size=DIM, **options):
    name = f"layers.{len(config.compilation_config.static_forward_context)}.attn"
    usual = {"num_kv_heads": KV_HEADS, "cache_config": config.cache_config, "prefix": name}
    with building(config):
        return kind(HEADS, head_size, 0.07, **usual | options)


class Group:
    """Layers with one builder, one cache and one table. No row has block 0, vLLM's null block."""

    def __init__(self, config, *layers):
        self.config, first = config, layers[0]
        dtype, names = first.kv_cache_torch_dtype, [layer.layer_name for layer in layers]
        sizes = {"block_size": PAGE_SIZE, "num_kv_heads": KV_HEADS, "head_size": DIM}
        spec = types.SimpleNamespace(dtype=dtype, **sizes)
        builder = first.get_attn_backend().get_builder_cls()
        self.builder = builder(spec, names, config, torch.device(DEVICE))
        usual = first.get_attn_backend().get_kv_cache_shape(1, 1, 1, DIM, first.kv_cache_dtype)
        shape = 1 + ROWS * COLUMNS, PAGE_SIZE, KV_HEADS, usual[-1]
        self.by_slot = torch.empty(shape, dtype=dtype, device=DEVICE).flatten(0, 1)
        self.by_slot.view(torch.uint8).fill_(255)  # NaN in every type
        for layer in layers:
            layer.kv_cache = self.by_slot.view(shape).transpose(1, 2)
        self.table = 1 + torch.randperm(ROWS * COLUMNS).view(ROWS, COLUMNS).int()
        self.slots = torch.full([STEP_TOKENS], -1, device=DEVICE)

    def slots_of(self, row, positions):
        positions = torch.as_tensor(positions, dtype=torch.int64)
        return (self.table[row, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE).long()

    def plan(self, rows, tokens, slots=None):
        """For rows of `(queries, length)`, padded to `tokens`. The host is told no lengths."""
        if slots is None:
            slots = torch.cat([self.slots_of(i, range(n - q, n)) for i, (q, n) in enumerate(rows)])
        self.slots.fill_(-1)[: len(slots)] = torch.as_tensor(slots)
        queries, lengths = zip(*rows, strict=True)
        starts = torch.tensor([0, *queries]).cumsum(0).int()
        common = CommonAttentionMetadata(
            query_start_loc=starts.to(DEVICE),
            query_start_loc_cpu=starts,
            seq_lens=integers(DEVICE, lengths),
            num_reqs=len(rows),
            num_actual_tokens=tokens,
            max_query_len=max(queries),
            max_seq_len=COLUMNS * PAGE_SIZE,
            block_table_tensor=self.table[: len(rows)].to(DEVICE),
            slot_mapping=self.slots[:tokens],
        )
        self.metadata = self.builder.build(0, common)

    def run(self, layer, q, k, v):
        slots = {layer.layer_name: self.slots[: len(q)]}
        with set_forward_context(
            {layer.layer_name: self.metadata}, self.config, slot_mapping=slots
        ):
            return layer(q.flatten(1), k.flatten(1), v.flatten(1)).view(q.shape)

    def snapshot(self):
        return self.by_slot.view(torch.uint8).clone()


def projections(tokens):
    """q, k and v, as slices of one fused projection."""
    return random(DEVICE, tokens, HEADS + 2 * KV_HEADS, DIM).split([HEADS, KV_HEADS, KV_HEADS], 1)
