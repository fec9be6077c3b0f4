"""vLLM's own engine on the backend gives transformers' tokens. `.ci/vllm` runs this."""

import pytest

from support.vllm.host import DEVICE, MARKS, OLDEST

# isort: split
from support.causal_lms import RoundingCache, small_model, transformers
from support.tensors import seeded, torch  # noqa: F401
from support.vllm.engine import MAX_LENGTH, STEP_TOKENS, reference, serve

pytestmark = MARKS

TOKENS, DRAFTS = 6, 3
CHANGES = {
    "bloom": {"num_key_value_heads": 8, "head_dim": 16},
    "deepseek_v3": {
        "num_key_value_heads": 8,
        "head_dim": 64,
        "q_lora_rank": 32,
        "qk_nope_head_dim": 128,
        "first_k_dense_replace": 2,  # no experts
    },
    "gemma4_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 8,
        "global_head_dim": 512,
        "vocab_size_per_layer_input": 96,
        "hidden_size_per_layer_input": 16,
    },
}
CASES = {
    "llama": ("llama", {"variables": {"VLLM_USE_V2_MODEL_RUNNER": "1"}}),
    "windows and a soft cap": ("gemma2", {}),
    "two windows in one group": ("gemma2", {"disable_hybrid_kv_cache_manager": True}),
}
if DEVICE == "cpu":  # on a GPU, vLLM's MLA layer takes no float32
    CASES["latent heads"] = "deepseek_v3", {}
# Later releases have no older runner, and run neither experts nor n-gram drafts on this CPU.
if OLDEST:
    CASES["the older model runner"] = "llama", {"variables": {"VLLM_USE_V2_MODEL_RUNNER": "0"}}
    CASES["sinks"] = "gpt_oss", {}
    CASES["alibi"] = "bloom", {}
    CASES["head-major pages"] = "llama", {"variables": {"VLLM_KV_CACHE_LAYOUT": "HND"}}
else:  # 0.26 cannot read this configuration from a recent transformers
    CASES["heads of 512, and layers that share a cache"] = "gemma4_text", {}


def saved(folder, family="llama", **changes):
    model = small_model(family, **CHANGES.get(family, {}) | changes)
    model.save_pretrained(folder)
    return model


def rounds():
    """A prompt that takes chunks beside decodes. Then its prefix again, and a row that fills up."""
    short, long, tail, full = (torch.randint(2, 96, [n]).tolist() for n in (3, 70, 5, MAX_LENGTH))
    return [[short, long], [long[:64] + tail, full[:-TOKENS]]]


def verify(run, model):
    assert len(run.replies) == 4
    for reply in run.replies:
        best = reference(model, reply).max(-1)
        assert reply.tokens == best.indices.tolist()
        assert reply.logprobs == pytest.approx(best.values.tolist(), abs=1e-3)
    assert run.kernels <= run.kernels_at_start


@pytest.mark.parametrize(("family", "options"), CASES.values(), ids=CASES)
def test_greedy_tokens_with_chunked_prefill_and_the_prefix_cache(tmp_path, family, options):
    model, run = saved(tmp_path, family), serve(tmp_path, rounds(), TOKENS, **options)
    verify(run, model)
    assert run.kernels
    assert run.replies[2].cached == 64
    # A decode, beside a chunk that is not its prompt's first.
    assert any(
        any(queries == 1 for queries, _ in rows)
        and any(STEP_TOKENS // 2 < queries < length for queries, length in rows)
        for rows in run.plans
    )
    if family == "llama":  # one plan a step, for both layers
        planned = sum(queries for rows in run.plans for queries, _ in rows)
        assert planned == sum(len(x.prompt) - x.cached + TOKENS - 1 for x in run.replies)


def draft_model(folder, model):
    """Near enough to the model that some of its drafts are accepted."""
    drafter = small_model("llama")
    drafter.load_state_dict({name: x + x.roll(1) / 20 for name, x in model.state_dict().items()})
    drafter.save_pretrained(folder / "drafter")
    return {"model": str(folder / "drafter"), "attention_backend": "CUSTOM"}


def ngram(folder, model):
    return {"prompt_lookup_min": 1, "prompt_lookup_max": 2}


@pytest.mark.parametrize("drafter", [draft_model, *[ngram] * OLDEST])
def test_drafts(tmp_path, drafter):
    model = saved(tmp_path)
    drafts = {"method": drafter.__name__, "num_speculative_tokens": DRAFTS}
    run = serve(tmp_path, rounds(), TOKENS, speculative_config=drafts | drafter(tmp_path, model))
    verify(run, model)
    assert any(queries == 1 + DRAFTS for rows in run.plans for queries, _ in rows)


class Fp8Cache(transformers.DynamicCache):
    def update(self, keys, values, *others, **keywords):
        rounded = (x.to(torch.float8_e4m3fn).to(x.dtype) for x in (keys, values))
        return super().update(*rounded, *others, **keywords)


@pytest.mark.parametrize(
    ("family", "name"), [("llama", "fp8"), ("llama", "nvfp4"), *[("deepseek_v3", "fp8")] * OLDEST]
)
def test_a_quantised_cache(tmp_path, family, name):
    """float16 moves some roundings, so it is only far nearer to such a cache than to none."""
    if name == "nvfp4":  # its steps are so large that the reference must round the same keys
        model = saved(tmp_path, family, num_hidden_layers=1).half()
    else:
        model = saved(tmp_path, family)
    run = serve(tmp_path, rounds(), TOKENS, dtype="float16", kv_cache_dtype=name)

    def error(cache):
        wanted = [reference(model, x, cache())[range(TOKENS), x.tokens] for x in run.replies]
        return (torch.stack(wanted) - torch.tensor([x.logprobs for x in run.replies])).norm()

    rounding = Fp8Cache if name == "fp8" else lambda: RoundingCache(name)
    assert error(rounding) < error(transformers.DynamicCache) / 2
    assert run.kernels <= run.kernels_at_start


# These would take two GPUs. Under context parallelism, Triton's interpreter cannot run the kernel
# with which later releases find the slots.
if DEVICE == "cpu" and not OLDEST:

    def test_each_rank_has_its_share_of_the_heads(tmp_path):
        model = saved(tmp_path)
        verify(serve(tmp_path, rounds(), TOKENS, tensor_parallel_size=2), model)


if DEVICE == "cpu" and OLDEST:
    SHARDED = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}

    def test_context_parallelism(tmp_path):
        model = saved(tmp_path, num_key_value_heads=1)
        run = serve(tmp_path, rounds(), TOKENS, cp_kv_cache_interleave_size=4, **SHARDED)
        verify(run, model)
        assert run.replies[2].cached == 64

    def test_context_parallelism_with_latent_heads(tmp_path):
        """vLLM takes the prompts, and without a GPU it cannot continue one."""
        model = saved(tmp_path, "deepseek_v3")
        whole = {"max_num_batched_tokens": 2 * MAX_LENGTH, "enable_prefix_caching": False}
        verify(serve(tmp_path, rounds(), TOKENS, **whole, **SHARDED), model)


def test_heads_over_512_are_refused_at_start_up(tmp_path):
    saved(tmp_path, head_dim=576)
    with pytest.raises(ValueError, match="multiples of 8 up to 512, got 576"):
        serve(tmp_path, [], TOKENS)
