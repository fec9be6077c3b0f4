"""Hugging Face models through stepgraph, against the library's own attention."""

import copy

import pytest

import stepgraph as sg

from support.bad_input import raises_naming
from support.causal_lms import (
    FAMILIES,
    PagedCache,
    cached,
    logits,
    ours,
    prompts,
    small_model,
    transformers,
)
from support.checkpoints import smollm
from support.tensors import assert_close, seeded, torch  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # for `cache`

CACHES = "dynamic", "static", "paged", "replayed"


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_float32_logits_with_every_cache(family):
    model, inputs, following = small_model(family), prompts(), torch.randint(2, 96, (3, 10))
    expected = logits(model, inputs, following)
    for kind in CACHES:
        assert_close(logits(ours(model), inputs, following, kind), expected, 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_logits_are_as_close_as_the_librarys(family):
    """The errors are two samples of nearly the same rounding, so they differ by a few percent."""
    model, following = small_model(family, "cuda").bfloat16(), torch.randint(2, 96, (4, 24))
    inputs = prompts("cuda", [0, 0, 13, 39], 40)
    exact = logits(copy.deepcopy(model).float(), inputs, following)

    def error(model, kind="dynamic"):
        return float((logits(model, inputs, following, kind) - exact).norm() / exact.norm())

    if family in ("llama", "qwen3"):  # sdpa has no soft cap or sinks
        model.set_attn_implementation("sdpa")
    theirs, errors = error(model), {kind: error(ours(model), kind) for kind in CACHES}
    print(family, model.config._attn_implementation, theirs, errors)
    assert max(errors.values()) <= 1.05 * theirs


@pytest.fixture(scope="module")
def smol():
    source = smollm()
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, padding_side="left")
    return tokenizer, transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("texts", "kind"),
    [
        (["The three largest cities of France are"], "replayed"),
        (["Once upon a time", "def fibonacci(n):\n    # Returns the nth number\n"], "dynamic"),
    ],
    ids=["alone", "padded"],
)
def test_a_pretrained_model_generates_the_same_tokens(smol, texts, kind):
    tokenizer, model = smol
    inputs = tokenizer(texts, return_tensors="pt", padding=True)
    greedy = {"do_sample": False, "min_new_tokens": 32, "max_new_tokens": 32}
    model.set_attn_implementation("sdpa")
    expected = model.generate(**inputs, **greedy)
    model.set_attn_implementation("stepgraph")
    with cached(model, kind, max_batch=1) as keywords:
        assert torch.equal(model.generate(**inputs, **greedy, **keywords), expected)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
@pytest.mark.parametrize("padding", ["none", "left", "right"])
def test_training(family, padding):
    model, inputs = small_model(family), prompts(padding=[0, 0] if padding == "none" else [0, 9])
    if padding == "right":
        inputs = {name: x.flip(1) for name, x in inputs.items()}
    gradients = []
    for each in ours(model), model:
        found = each.train()(**inputs, use_cache=False).logits[inputs["attention_mask"].bool()]
        found.square().mean().backward()
        gradients.append([weight.grad.flatten() for weight in each.parameters()])
    for found, expected in zip(*gradients, strict=True):
        assert_close(found, expected, 1e-4)


@pytest.mark.slow
def test_an_encoder_with_padding():
    config = transformers.BertConfig(
        vocab_size=96, hidden_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    model, inputs = transformers.BertModel(config).eval(), prompts()
    real = inputs["attention_mask"].bool()
    assert_close(ours(model)(**inputs)[0][real], model(**inputs)[0][real], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dynamic", "replayed"])
def test_a_second_turn_leaves_padding_inside_the_rows(kind):
    model, first, second = small_model("llama"), prompts(), prompts(padding=[4, 0, 2], tokens=5)
    attending = ours(model)
    with cached(attending, kind) as keywords:
        keywords = keywords or {"past_key_values": transformers.DynamicCache(config=model.config)}
        ids = attending.generate(**first, **keywords, max_new_tokens=3)
        masks = first["attention_mask"], torch.ones(3, 3).long(), second["attention_mask"]
        ids, mask = torch.cat((ids, second["input_ids"]), 1), torch.cat(masks, 1)
        found = attending.generate(ids, attention_mask=mask, **keywords, max_new_tokens=6)
    assert torch.equal(found, model.generate(ids, attention_mask=mask, max_new_tokens=6))


@pytest.mark.parametrize("more", [0, 4])
@torch.no_grad()
@pytest.mark.slow
def test_a_mask_may_hide_the_stored_end_of_a_row_but_nothing_else(more):
    """A row that ends early is filled with pad tokens, which the next turn's mask leaves out."""
    model, inputs = small_model("llama"), prompts(padding=[0, 3], tokens=22 + more)
    ids, mask = inputs.values()
    attending, cache = ours(model), PagedCache(model.config, 2, 64)
    attending(ids[:, :21], attention_mask=mask[:, :21], past_key_values=cache)
    with cache.replaying(attending):
        for column in 1, 9:  # padding that was never stored, then a token amid others
            changed = mask.clone()
            changed[1, column] ^= 1
            with raises_naming("attention_mask"):
                attending(ids[:, 21:], attention_mask=changed, past_key_values=cache)
        with raises_naming("attention_mask"):
            attending(ids[:, 21:], attention_mask=mask[:, 21:], past_key_values=cache)
        mask[0, 14:21] = 0
        found = attending(ids[:, 21:], attention_mask=mask, past_key_values=cache).logits
    assert_close(found, model(ids, attention_mask=mask).logits[:, 21:], 1e-4)


@pytest.mark.parametrize("kind", ["paged", "replayed"])
@pytest.mark.parametrize("whole", [0, 5])
@torch.no_grad()
@pytest.mark.slow
def test_an_interrupted_pass_is_not_taken_for_stored_tokens(kind, whole):
    model, ids = ours(small_model("llama")), torch.randint(2, 96, (1, 9))
    with cached(model, kind) as keywords:
        if whole:
            model(ids[:, :whole], **keywords)
        hook = model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0)
        with hook, pytest.raises(ZeroDivisionError):
            model(ids[:, whole:8], **keywords)
        with pytest.raises(RuntimeError, match=f"only its first {whole} positions"):
            model(ids[:, 8:], **keywords)
        cache = keywords["past_key_values"]
        cache.crop(whole - cache.get_seq_length())
        model(ids[:, whole:8], **keywords)
        found = model(ids[:, 8:], **keywords).logits
    assert_close(found, model(ids).logits[:, 8:], 1e-4)


def test_a_model_that_takes_positions_from_the_cache_is_not_replayed():
    sizes = {"d_model": 32, "decoder_layers": 2, "decoder_attention_heads": 2}
    config = transformers.BartConfig(vocab_size=96, init_std=0.2, encoder_layers=2, **sizes)
    model, ids = transformers.BartForCausalLM(config).eval(), torch.randint(3, 96, (2, 8))
    attending, cache = ours(model), PagedCache(model.config, 2, 8)
    with cache.replaying(attending), torch.no_grad():
        attending(ids[:, :5], past_key_values=cache)
        with pytest.warns(UserWarning, match="not replayed") as warned:
            found = [attending(ids[:, [i]], past_key_values=cache).logits for i in range(5, 8)]
    assert_close(torch.cat(found, 1), model(ids).logits[:, 5:], 1e-4)
    assert sum("not replayed" in str(each.message) for each in warned) == 1
    assert cache.graph is None


@torch.no_grad()
def test_positions_after_an_image_are_left_to_the_model():
    text = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.3}
    text |= {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
    vision = {"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision, image_token_id=9)
    model = transformers.Qwen2VLForConditionalGeneration(config).eval()
    ids = torch.tensor([[3, 9, 9, 9, 9, 4]])
    image = {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    image["mm_token_type_ids"] = (ids == 9).int()

    def second_logits(model, cache):
        model(ids, **image, past_key_values=cache)
        return model(ids[:, :1], past_key_values=cache).logits

    attending, cache = ours(model), PagedCache(config, 1, 16)
    with cache.replaying(attending):
        found = second_logits(attending, cache)
    assert_close(found, second_logits(model, transformers.DynamicCache(config=config)), 1e-4)


@pytest.mark.slow
def test_beams_share_pages():
    model, inputs = small_model("llama"), prompts(padding=[0, 7])
    attending, options = ours(model), {"num_beams": 2, "max_new_tokens": 14}
    with cached(attending, "replayed") as keywords:
        found = attending.generate(**inputs, **options, **keywords)
    assert torch.equal(found, model.generate(**inputs, **options))


def test_drafts_are_cropped():
    model, ids = small_model("llama"), torch.tensor([[5, 6, 7, 8, 9] * 4])
    attending, cache = ours(model), PagedCache(model.config, 1, 64)
    options = {"max_new_tokens": 12, "prompt_lookup_num_tokens": 3}
    found = attending.generate(ids, past_key_values=cache, **options)
    assert torch.equal(found, model.generate(ids, max_new_tokens=12))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dynamic", "paged", "replayed"])
@pytest.mark.parametrize("way", ["assistant", "look-up", "chunks"])
def test_a_window_with_drafts_or_a_prompt_in_chunks(kind, way):
    """In transformers 5.17, an assistant's cache hands over more keys than its mask covers."""
    model, assistant = (small_model("mistral", sliding_window=6) for _ in range(2))
    assistant.generation_config.assistant_confidence_threshold = 0  # so that drafts are long
    ids, attending = torch.tensor([[5, 6, 7, 8] * 4 + [5]]), ours(model)
    options = {
        "assistant": {"assistant_model": ours(assistant)},
        "look-up": {"prompt_lookup_num_tokens": 3},
        "chunks": {"prefill_chunk_size": 8},
    }
    with cached(attending, kind) as keywords:
        found = attending.generate(ids, max_new_tokens=12, **options[way], **keywords)
    assert torch.equal(found, model.generate(ids, max_new_tokens=12))


@torch.no_grad()
def test_a_sliding_cache_that_keeps_its_past_gives_the_same_logits():
    model, inputs = small_model("mistral", sliding_window=6), prompts(padding=[0, 15])
    (ids, mask), attending = inputs.values(), ours(model)
    cache = transformers.DynamicCache(config=model.config)
    cache.activate_past_recording()
    found = [
        attending(ids[:, start:stop], attention_mask=mask[:, :stop], past_key_values=cache).logits
        for start, stop in ((0, 17), (17, 18), (18, 21))
    ]
    assert_close(torch.cat(found[1:], 1), model(**inputs).logits[:, 17:], 1e-4)


def test_a_caches_sizes_may_be_tensors():
    model, inputs = small_model("llama"), prompts()
    cache = PagedCache(model.config, torch.tensor(3), inputs["attention_mask"].sum(1).max() + 2)
    found = ours(model).generate(**inputs, max_new_tokens=3, past_key_values=cache)
    assert torch.equal(found, model.generate(**inputs, max_new_tokens=3))


def test_a_copy_of_a_cache_goes_on_alone():
    model, ids = small_model("llama"), torch.randint(2, 96, (1, 20))
    attending, cache = ours(model), PagedCache(model.config, 1, 64)
    with cache.replaying(attending):
        ids = attending.generate(ids, past_key_values=cache, max_new_tokens=3)
    expected = model.generate(ids, max_new_tokens=5)
    for each in copy.deepcopy(cache), cache:
        assert torch.equal(
            attending.generate(ids, past_key_values=each, max_new_tokens=5), expected
        )


@pytest.mark.parametrize("kind", ["dynamic", "paged"])
def test_autocast(kind):
    model, inputs, following = small_model("llama"), prompts(), torch.randint(2, 96, (3, 3))
    with torch.autocast("cpu"):
        found = logits(ours(model), inputs, following, kind)
    assert_close(found, logits(model, inputs, following), 5e-2)


@torch.no_grad()
def test_a_call_that_wants_more_than_logits_is_not_replayed():
    model = ours(small_model("llama"))
    cache = PagedCache(model.config, 1, 8)
    with cache.replaying(model):
        found = model(torch.tensor([[3]]), past_key_values=cache, output_hidden_states=True)
    assert len(found.hidden_states) == 3
    assert cache.graph is None


@torch.no_grad()
def test_a_full_cache_raises_and_stays_usable():
    model, ids = ours(small_model("llama")), torch.randint(2, 96, (3, 40))
    cache = PagedCache(model.config, 2, 33, pages=3)
    with raises_naming("max_batch"):
        model(ids, past_key_values=cache)
    model(ids[:2, :15], past_key_values=cache)
    with raises_naming("max_length"):
        model(ids[:2, 15:], past_key_values=cache)
    with pytest.raises(sg.OutOfPages):
        model(ids[:2, 15:20], past_key_values=cache)
    with raises_naming("reset"):
        model(ids[:1, 15:16], past_key_values=cache)
    found = model(ids[:2, 15:16], past_key_values=cache).logits
    assert_close(found, model(ids[:2, :16]).logits[:, -1:], 1e-4)


def test_a_paged_cache_refuses_other_attention_and_gradients():
    model, ids = small_model("llama"), torch.tensor([[3, 4]])
    with pytest.raises(AttributeError, match="stepgraph"), torch.no_grad():
        model(ids, past_key_values=PagedCache(model.config, 1, 8))
    with pytest.raises(RuntimeError, match="no_grad"):
        ours(model)(ids, past_key_values=PagedCache(model.config, 1, 8))


@pytest.mark.parametrize(
    "options",
    [
        {"attention_mask": torch.ones(1, 1, 4, 4, dtype=torch.bool)},
        {"attention_mask": torch.ones(1, 4, 4).tril()},
        {"output_attentions": True},
        {"position_bias": torch.ones(1)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_cannot_be_honoured_raises(options):
    with raises_naming(next(iter(options))):
        ours(small_model("llama"))(torch.tensor([[3, 4, 5, 6]]), **options)


def test_keys_that_the_mask_does_not_know_of_raise():
    """DeepSeek V4 appends compressed keys, and extends the mask only if it is a matrix."""
    model = ours(small_model("llama"))
    x = torch.ones(1, 2, 6, 8)
    mask = transformers.masking_utils.create_causal_mask(model.config, x[0, :1, :4], None, None)
    with raises_naming("attention_mask"):
        transformers.AttentionInterface()["stepgraph"](None, x[:, :, :4], x, x, mask)


@pytest.mark.parametrize("family", ["bloom", "mpt"])
def test_a_model_with_attention_of_its_own_raises(family):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 96}
    config = transformers.AutoConfig.for_model(family, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="stepgraph")
    with pytest.raises((AttributeError, ValueError), match="another attn_implementation"):
        model(**prompts())


@pytest.mark.slow
def test_a_padded_forward_pass_compiles_whole():
    model, inputs = small_model("llama"), prompts(padding=[0, 9])
    compiled = torch.compile(ours(model), fullgraph=True, backend="eager")
    real = inputs["attention_mask"].bool()
    assert_close(compiled(**inputs).logits[real], model(**inputs).logits[real], 1e-4)


def test_dropout_raises():
    with raises_naming("dropout"):
        ours(small_model("llama", attention_dropout=0.1)).train()(torch.tensor([[3, 4]]))
