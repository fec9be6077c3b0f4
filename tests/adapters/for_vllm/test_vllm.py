"""vLLM's classic functions, called with its positional arguments."""

import pytest

pytest.importorskip("torch")

from stepgraph.adapters import vllm

from support.bad_input import raises_naming
from support.tensors import (
    DIM,
    HEADS,
    KV_HEADS,
    PAGE_SIZE,
    assert_close,
    attend_rows,
    captured,
    integers,
    random,
    seeded,  # noqa: F401
    slopes,
    torch,
)

LENGTHS, BLOCKS = [1, 0, 37, 64], 17


class Engine:
    """A cache that holds `LENGTHS` tokens, stored by `reshape_and_cache`."""

    def __init__(self, device, kv_cache_dtype="auto"):
        fp8 = kv_cache_dtype != "auto"
        like = {"dtype": torch.uint8 if fp8 else torch.bfloat16, "device": device}
        x = 16 if fp8 else 8
        joint = torch.zeros(2, BLOCKS, KV_HEADS * DIM * PAGE_SIZE, **like)
        self.cache = (
            joint[0].view(BLOCKS, KV_HEADS, DIM // x, PAGE_SIZE, x),
            joint[1].view(BLOCKS, KV_HEADS, DIM, PAGE_SIZE),
        )
        self.tables = torch.randperm(16).view(4, 4).int().to(device)
        self.lengths = integers(device, LENGTHS)
        self.types = kv_cache_dtype, *torch.tensor([0.25, 0.5], device=device)
        qkv = random(device, 4 * 64, HEADS + 2 * KV_HEADS, DIM)
        q, self.k, self.v = qkv.split([HEADS, KV_HEADS, KV_HEADS], 1)
        self.q, self.out = q[:4], q.new_full((4, HEADS, DIM), torch.nan)
        tokens = torch.arange(64, device=device)
        slots = self.tables[:, tokens // PAGE_SIZE] * PAGE_SIZE + tokens % PAGE_SIZE
        self.slots = torch.where(tokens < self.lengths[:, None], slots, -1).flatten()
        self.new = self.k, self.v
        vllm.reshape_and_cache(*self.new, *self.cache, self.slots, *self.types)
        if fp8:
            self.k, self.v = (
                (new / scale).to(torch.float8_e4m3fn).float() * scale
                for new, scale in zip((self.k, self.v), self.types[1:], strict=True)
            )

    def arguments(self, alibi=None):
        step = self.tables, self.lengths, PAGE_SIZE, 64
        return [self.q, *self.cache, KV_HEADS, 0.07, *step, alibi, *self.types]

    def verify(self, **options):
        lengths = self.lengths.tolist()
        rows = ([x[64 * i :][:n] for i, n in enumerate(lengths)] for x in (self.k, self.v))
        assert_close(self.out, attend_rows(self.q[:, None], *rows, scale=0.07, **options)[0][:, 0])


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_v1_reads_what_reshape_and_cache_stored(device, kv_cache_dtype):
    engine = Engine(device, kv_cache_dtype)
    assert vllm.paged_attention_v1(engine.out, *engine.arguments()) is None
    engine.verify()


def test_numbers_may_be_tensors(device):
    engine = Engine(device)
    arguments = engine.arguments()
    held = (torch.tensor(x, device=device) if type(x) in (int, float) else x for x in arguments)
    vllm.paged_attention_v1(engine.out, *held)
    engine.verify()


def test_v2_with_alibi(device):
    engine, alibi = Engine(device), slopes(device)
    sums = torch.empty(4, HEADS, 1, device=device)
    scratch = sums, torch.empty_like(sums), engine.out.new_empty(4, HEADS, 1, DIM)
    vllm.paged_attention_v2(engine.out, *scratch, *engine.arguments(alibi), 0, 0, 0, 64, 0)
    engine.verify(slopes=alibi)


def test_the_classic_layout_is_vllms():
    engine = Engine("cpu")
    token = 2 * 64 + 21
    block, offset = divmod(int(engine.slots[token]), PAGE_SIZE)
    assert torch.equal(engine.cache[0][block, :, :, offset].flatten(1), engine.k[token])
    assert torch.equal(engine.cache[1][block, :, :, offset], engine.v[token])


@pytest.mark.parametrize("kv_cache_dtype", ["auto", pytest.param("fp8", marks=pytest.mark.slow)])
def test_interleaved_values(device, kv_cache_dtype):
    engine = Engine(device, kv_cache_dtype)
    keys, values = (torch.zeros_like(each) for each in engine.cache)
    new, others = engine.new, (engine.slots, *engine.types)
    with raises_naming("value_cache"):
        vllm.reshape_and_cache(*new, keys, values.mT, *others, interleaved_v=True)
    vllm.reshape_and_cache(*new, keys, values, *others, interleaved_v=True)
    assert torch.equal(keys, engine.cache[0])
    runs = engine.cache[1].unflatten(3, (-1, keys.shape[4]))
    assert torch.equal(values.flatten(), runs.transpose(2, 3).flatten())


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "bfloat16", "fp8_e4m3"])
def test_the_flash_layout_with_padded_tokens(device, kv_cache_dtype):
    fp8 = kv_cache_dtype.startswith("fp8")
    dtype = torch.float8_e4m3fn if fp8 else torch.bfloat16
    cache = torch.zeros(2, 3, KV_HEADS, PAGE_SIZE, DIM, device=device).to(dtype).transpose(2, 3)
    new = random(device, 2, 8, KV_HEADS, DIM)
    slots = torch.tensor([47, -1, 16], device=device)
    vllm.reshape_and_cache_flash(*new, *cache, slots, kv_cache_dtype, 0.5, 0.5)
    expected = torch.zeros(2, 48, KV_HEADS, DIM, device=device)
    expected[:, [47, 16]] = (new[:, [0, 2]] * (2 if fp8 else 1)).to(dtype).float()
    assert torch.equal(cache.float().flatten(1, 2), expected)


@pytest.mark.parametrize(
    ("name", "index", "value"),
    [
        ("key_cache", 1, torch.zeros(BLOCKS, PAGE_SIZE, KV_HEADS, DIM)),
        ("num_kv_heads", 3, 4),
        ("block_size", 7, 32),
        ("lengths", 8, 16),
        ("kv_cache_dtype", 10, "fp8_e5m2"),
        ("kv_cache_dtype", 10, "float16"),
        ("blocksparse_vert_stride", 15, 8),
    ],
)
def test_what_cannot_be_honoured_raises(name, index, value):
    engine = Engine("cpu")
    arguments = [*engine.arguments(), 0, 0, 0]
    arguments[index] = value
    with raises_naming(name):
        vllm.paged_attention_v1(engine.out, *arguments)


@pytest.mark.gpu
def test_an_engines_graph_follows_its_lengths():
    engine = Engine("cuda")
    graph, _ = captured(lambda: vllm.paged_attention_v1(engine.out, *engine.arguments()))
    for lengths in LENGTHS, [0, 0, 16, 33]:
        engine.lengths.copy_(torch.tensor(lengths))
        graph.replay()
        engine.verify()
