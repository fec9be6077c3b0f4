"""The backend under vLLM's layers, on steps that a small engine does not make. See `.ci/vllm`."""

import types

import pytest

from support.vllm.host import DEVICE, MARKS

# isort: split
from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import AttentionSelectorConfig

import stepgraph as sg

from support.attention import formats
from support.tensors import DIM, HEADS, assert_close, attend, seeded, slopes, torch  # noqa: F401
from support.vllm.layers import ROWS, Group, add_layer, configuration, projections

pytestmark = MARKS

DRAFT_MODEL = types.SimpleNamespace(method="draft_model", num_speculative_tokens=3)
both_writes = pytest.mark.parametrize("drafter", [None, DRAFT_MODEL], ids=["fused", "by slot"])


@pytest.fixture
def config(tmp_path):
    return configuration(tmp_path)


def group_of(config, *layers, drafter=None):
    config.speculative_config = drafter
    return Group(config, *layers)


def step(group, layer, sequences, rows, tokens):
    """Runs the last tokens of `sequences` that `rows` ask for. Returns each row's result."""
    group.plan(rows, tokens)
    taken = [[x[n - q : n] for x in own] for own, (q, n) in zip(sequences, rows, strict=False)]
    padded = projections(tokens)
    for target, parts in zip(padded, zip(*taken, strict=True), strict=True):
        live = torch.cat(parts)
        target.fill_(torch.nan)[: len(live)] = live
    *results, padding = group.run(layer, *padded).split([q for q, _ in rows] + [tokens - len(live)])
    assert not padding.any()
    return results


def verify(results, sequences, rows, **options):
    for found, (q, k, v), (count, n) in zip(results, sequences, rows, strict=False):
        if count:
            assert_close(found, attend(q[n - count : n], k[:n], v[:n], scale=0.07, **options)[0])


PROMPTS, MIXED = [(30, 30), (20, 20), (1, 1)], [(1, 31), (25, 45), (4, 5), (0, 0)]


def sequences():
    return [projections(64) for _ in range(ROWS)]


@both_writes
def test_padded_steps_with_every_score_option(config, drafter):
    sinks = torch.nn.Parameter(torch.randn(HEADS).to(DEVICE, torch.bfloat16), requires_grad=False)
    scores = {"logits_soft_cap": 2.0, "alibi_slopes": slopes("cpu").tolist(), "sinks": sinks}
    layer = add_layer(config, per_layer_sliding_window=9, **scores)
    group, given = group_of(config, layer, drafter=drafter), sequences()
    sinks.add_(1)  # as the weights are loaded again
    for rows in PROMPTS, MIXED:
        results = step(group, layer, given, rows, 56)
        verify(results, given, rows, window=9, soft_cap=2.0, slopes=slopes(DEVICE), sinks=sinks)
        group.table[0, 0] = 0  # the window has passed it
    assert (~group.by_slot.isnan()).any(2).any(1).sum() == 31 + 45 + 5


@both_writes
@pytest.mark.parametrize("scales", [(0.25, 0.5), ([0.25, 1.0], [2.0, 0.125])], ids=str)
def test_fp8_with_scales_and_a_layer_that_shares_the_cache(tmp_path, scales, drafter):
    config = configuration(tmp_path, kv_cache_dtype="fp8")
    layer = add_layer(config)
    sharing = add_layer(config, kv_sharing_target_layer_name=layer.layer_name)
    layer._k_scale, layer._v_scale = scales = torch.tensor(scales, device=DEVICE).unbind()
    group, given = group_of(config, layer, sharing, drafter=drafter), sequences()

    def rounded(x, scale):
        return (x / scale[..., None]).to(torch.float8_e4m3fn).float() * scale[..., None]

    stored = [(q, *map(rounded, new, scales)) for q, *new in given]
    others = [(q, -k, -v) for q, k, v in given]
    for rows in PROMPTS, MIXED:
        verify(step(group, layer, given, rows, 56), stored, rows)
        before = group.snapshot()
        verify(step(group, sharing, others, rows, 56), stored, rows)
        assert torch.equal(group.snapshot(), before)


@both_writes
@pytest.mark.parametrize(
    ("name", "kv_dtype"),
    [
        ("fp8_e5m2", "float8_e5m2"),
        ("fp8_per_token_head", "float8_e4m3fn"),
        ("int8_per_token_head", "int8"),
        ("nvfp4", "nvfp4"),
    ],
)
def test_the_other_quantised_caches(tmp_path, name, kv_dtype, drafter):
    config = configuration(tmp_path, kv_cache_dtype=name)
    layer = add_layer(config)
    group, given = group_of(config, layer, drafter=drafter), sequences()
    stored = [(q, *(formats.rounded(kv_dtype, x) for x in new)) for q, *new in given]
    for rows in PROMPTS, MIXED:
        verify(step(group, layer, given, rows, 56), stored, rows)


@both_writes
def test_an_idle_ranks_dummy_step_leaves_the_cache_alone(config, drafter):
    """Its rows have lengths, and the tables of earlier requests."""
    layer = add_layer(config)
    group = group_of(config, layer, drafter=drafter)
    step(group, layer, sequences(), PROMPTS, 56)
    before = group.snapshot()
    group.plan([(1, 1), (4, 4)], 8, slots=[-1] * 5)
    assert group.run(layer, *projections(8)).isfinite().all()
    assert torch.equal(group.snapshot(), before)


def test_a_drafters_tokens_with_no_slot_are_not_stored(config):
    """Those that were rejected, and those past the model's length."""
    layer = add_layer(config)
    group = group_of(config, layer, drafter=DRAFT_MODEL)
    expected, (q, k, v) = group.by_slot.normal_().clone(), projections(8)
    slots = [*group.slots_of(0, [5, 6]), -1, -1, *group.slots_of(1, [62, 63]), -1, -1]
    group.plan([(4, 9), (4, 66)], 8, slots)
    assert group.run(layer, q, k, v).isfinite().all()
    kept = [0, 1, 4, 5]
    expected[torch.tensor(slots)[kept]] = torch.cat((k, v), 2)[kept]
    assert torch.equal(group.by_slot, expected)


def test_rows_share_a_prefix_that_the_same_step_stores(config, monkeypatch):
    """vLLM's prefix cache hands out a block as soon as a request is scheduled to fill it."""
    made, attention = [], sg.Attention
    monkeypatch.setattr(sg, "Attention", lambda **x: made.append(x) or attention(**x))
    layer = add_layer(config)
    group, given = group_of(config, layer), sequences()
    assert [keywords["share_prefixes"] for keywords in made] == [True]
    group.table[1:, :2] = group.table[0, :2]
    for own in given[1:]:
        for mine, first in zip(own, given[0], strict=True):
            mine[:32] = first[:32]
    for rows in [(40, 40), (1, 33), (5, 37), (1, 33)], [(1, 41), (1, 34), (1, 38), (4, 37)]:
        verify(step(group, layer, given, rows, 56), given, rows)


def test_chunked_local_attention_has_more_rows_than_requests(config):
    layer = add_layer(config, ChunkedLocalAttention, attention_chunk_size=16)
    group, given = group_of(config, layer), sequences()
    step(group, layer, given, [(15, 15)] * ROWS, 60)
    rows = [(2, 17), (2, 17), (18, 33), (42, 57)]
    for found, own, (q, n) in zip(step(group, layer, given, rows, 64), given, rows, strict=True):
        chunks = zip(*(x[:n].split(16) for x in own), strict=True)
        assert_close(found, torch.cat([attend(*x, scale=0.07)[0] for x in chunks])[n - q :])


def test_a_graph_follows_the_plans_of_later_steps(config):
    layer = add_layer(config)
    group, given = group_of(config, layer), sequences()
    support = type(group.builder).get_cudagraph_support(config, group.builder.kv_cache_spec)
    assert support is AttentionCGSupport.ALWAYS
    inputs = projections(56)
    out = torch.empty_like(inputs[0])
    group.plan([(14, 14)] * ROWS, 56, slots=[-1] * 56)
    with sg.record(DEVICE) as graph:
        layer.impl.forward(layer, *inputs, layer.kv_cache, group.metadata, out)

    def replay(_, *new):
        for recorded, values in zip(inputs, new, strict=True):
            recorded.copy_(values)
        graph.replay()
        return out

    group.run = replay
    for rows in PROMPTS, MIXED:
        verify(step(group, layer, given, rows, 56), given, rows)


def test_batch_invariance(config, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    made, attention = [], sg.Attention
    monkeypatch.setattr(sg, "Attention", lambda **x: made.append(x) or attention(**x))
    layer = add_layer(config)
    group, given = group_of(config, layer), sequences()
    assert [keywords["batch_invariant"] for keywords in made] == [True]
    (whole,) = step(group, layer, given, [(31, 31)], 31)
    chunks = [step(group, layer, given, rows, 56)[0] for rows in (PROMPTS, MIXED)]
    assert torch.equal(torch.cat(chunks), whole)


@pytest.mark.parametrize(
    ("asked", "reason"),
    [
        ({"head_size": 576}, "up to 512, got 576"),
        ({"head_size": 100}, "multiples of 8"),
        ({"use_mla": True}, "MLA"),
        ({"use_sparse": True}, "sparse"),
        ({"use_mm_prefix": True}, "multimodal"),
        ({"use_non_causal": True}, "non-causal"),
        ({"use_pcp": True}, "PCP"),
        ({"attn_type": "encoder_only"}, "encoder_only"),
        ({"kv_cache_dtype": "int4_per_token_head"}, "got int4_per_token_head"),
        ({"kv_cache_dtype": "nvfp4", "head_size": 72}, "multiples of 16, got 72"),
        ({"kv_cache_dtype": "float16"}, "got float16 under torch.bfloat16"),
        ({"kv_cache_dtype": "fp8", "dtype": torch.float32}, "got fp8 under torch.float32"),
        ({"block_size": 8}, "block_size"),
        ({"device_capability": DeviceCapability(7, 5)}, "compute capability"),
    ],
    ids=str,
)
def test_what_is_declared_unsupported(config, asked, reason):
    usual = AttentionSelectorConfig(DIM, torch.bfloat16, "auto", 16, use_per_head_quant_scales=True)
    usual = usual._asdict() | {"device_capability": DeviceCapability(8, 0)}
    validate = AttentionBackendEnum.CUSTOM.get_class().validate_configuration
    assert validate(**usual) == []
    assert reason in " ".join(validate(**usual | asked))


@pytest.mark.parametrize(
    ("part", "name", "value"),
    [
        ("model_config", "rswa_window", 128),
        ("model_config", "is_diffusion", True),
    ],
)
def test_an_engine_that_vllm_may_not_ask_about_is_refused(config, monkeypatch, part, name, value):
    part = getattr(config, part)
    monkeypatch.setattr(part if name in vars(part) else type(part), name, value)
    with pytest.raises(ValueError, match=r"R-SWA|rswa_window|diffusion"):
        add_layer(config)


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"per_layer_sliding_window": 9}, "a window"), ({"alibi_slopes": [1.0] * HEADS}, "ALiBi")],
)
def test_what_context_parallelism_refuses(config, options, reason):
    layer = add_layer(config, **options)
    layer.impl.dcp_world_size = 2
    with pytest.raises(ValueError, match=f"{reason} under context parallelism"):
        Group(config, layer)


class OtherAttention(Attention):
    pass


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"kind": OtherAttention}, "OtherAttention"),
        ({"head_size_v": 64}, "64"),
        ({"sinks": torch.zeros(3)}, "sinks"),
        ({"dual_chunk_attention_config": {}}, "dual_chunk_attention_config"),
    ],
)
def test_a_layer_is_refused_before_its_first_step(config, options, reason):
    with pytest.raises((ValueError, TypeError), match=reason):
        Group(config, add_layer(config, **options))
