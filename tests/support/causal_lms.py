"""Small random `transformers` models, and a CPU recording that freezes what a GPU's does."""

import contextlib
import copy

import pytest

from support.attention.formats import rounded
from support.tensors import DIM, HEADS, KV_HEADS, torch

transformers = pytest.importorskip("transformers")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

import stepgraph as sg  # noqa: E402
from stepgraph.adapters.transformers import PagedCache, register  # noqa: E402
from stepgraph.runtime.queue import active  # noqa: E402

register()

OLDEST = transformers.__version__.startswith("5.17.")
WINDOWED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {},
    "qwen3": {},
    "gemma2": WINDOWED | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 64},
    "gpt_oss": WINDOWED | {"num_local_experts": 2, "num_experts_per_tok": 2},
}
PADDING = [0, 13, 20]


def small_model(family, device="cpu", **changes):
    sizes = {"vocab_size": 96, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "head_dim": DIM}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(
        family, **sizes | heads | tokens | FAMILIES.get(family, {}) | changes, initializer_range=0.1
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, weight in model.named_parameters():
        if name.endswith("sinks"):
            torch.nn.init.normal_(weight, 2.0)
    return model.to(device).eval()


def ours(model):
    model = copy.deepcopy(model)
    model.set_attn_implementation("stepgraph")
    return model


def prompts(device="cpu", padding=PADDING, tokens=21):
    mask = torch.arange(tokens) >= torch.tensor(padding)[:, None]
    ids = torch.randint(2, 96, mask.shape) * mask
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


@contextlib.contextmanager
def cached(model, kind, max_batch=4, max_length=64):
    """The keywords for `generate`."""
    cache = PagedCache(model.config, max_batch, max_length)
    with cache.replaying(model) if kind == "replayed" else contextlib.nullcontext():
        if kind == "static":
            yield {"cache_implementation": "static", "disable_compile": True}
        else:
            yield {} if kind == "dynamic" else {"past_key_values": cache}
    assert (cache.graph is not None) == (kind == "replayed")


def logits(model, inputs, following, kind="dynamic"):
    """[batch, steps, vocabulary] from `generate`, which is made to pick `following`."""
    start = inputs["input_ids"].shape[1]
    with cached(model, kind) as keywords:
        found = model.generate(
            **inputs,
            **keywords,
            max_new_tokens=following.shape[1],
            prefix_allowed_tokens_fn=lambda row, ids: [int(following[row, len(ids) - start])],
            return_dict_in_generate=True,
            output_logits=True,
        )
    return torch.stack(found.logits, 1)


class RoundingCache(transformers.DynamicCache):
    """The library's own, of keys and values that have been through a quantised format."""

    def __init__(self, kv_dtype):
        super().__init__()
        self.kv_dtype = kv_dtype

    def update(self, k, v, *others, **keywords):
        new = (rounded(self.kv_dtype, x).to(x.dtype) for x in (k, v))
        return super().update(*new, *others, **keywords)


class Capture(TorchDispatchMode):
    """Hands each of PyTorch's operations to `call`, with its arguments as they are now."""

    def __init__(self, call):
        super().__init__()
        self.call = call

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        def run():
            return operation(*arguments, **keywords or {})

        @torch.inference_mode()  # a kernel writes to a tensor whatever mode made it
        def again():
            for old, new in zip(tree_leaves(results), tree_leaves(run()), strict=True):
                if not isinstance(old, torch.Tensor):
                    assert old == new, f"the recording froze the result of {operation}"
                elif old.data_ptr() != new.data_ptr():  # else it is a view, or was done in place
                    old.copy_(new)

        results = run()
        self.call(again)
        return results


@pytest.fixture(autouse=True)
def frozen(monkeypatch):
    """A CPU replay calls the model again, so it could never be stale. With this it does not."""
    call = sg.call

    def capture(function):
        with contextlib.nullcontext() if active.recorder.device.is_gpu else Capture(call):
            function()

    monkeypatch.setattr(sg, "call", capture)
