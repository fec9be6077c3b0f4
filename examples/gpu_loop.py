"""The loop on the GPU: one launch generates until an end token, or until the pages run out."""

from pathlib import Path

import numpy as np
from common import DIM, HEADS, KV_HEADS, PAGE_SIZE, SHAPE, choose_device, random

import stepgraph as sg

BATCH, COLUMNS, VOCABULARY, END = 2, 4, 128, 0
MAX_LENGTH, ALL_HEADS = COLUMNS * PAGE_SIZE, HEADS + 2 * KV_HEADS


def sample_on_cpu(x, text, stop, logits, embeddings, lengths):
    tokens = (logits[:, 0, :VOCABULARY].argmax(1) + lengths) % VOCABULARY
    x[:], text[range(BATCH), lengths - 1] = embeddings[tokens], tokens
    stop |= END in tokens


sample = sg.Kernel(
    Path(__file__).with_suffix(".cu"),
    "sample",
    {
        "x": "bfloat16[]",
        "text": "int32[]",
        "stop": "bool[1]",
        "logits": "const bfloat16[]",
        "embeddings": "const bfloat16[]",
        "lengths": "const int32[]",
    },
    defines={
        "VOCABULARY": VOCABULARY,
        "END": END,
        "MAX_LENGTH": MAX_LENGTH,
        "WIDTH": ALL_HEADS * DIM,
        "LOGITS_STRIDE": HEADS * DIM,
    },
    cpu=sample_on_cpu,
)

device = choose_device()
attention = sg.DecodeAttention(**SHAPE, max_batch=BATCH, max_length=MAX_LENGTH, device=device)
cache = sg.empty((2, BATCH * COLUMNS, PAGE_SIZE, KV_HEADS, DIM), "bfloat16", device)
embeddings = sg.asarray(random(VOCABULARY, ALL_HEADS, DIM), device)
x = sg.empty((BATCH, ALL_HEADS, DIM), "bfloat16", device)
out = sg.empty((BATCH, HEADS, DIM), "bfloat16", device)
text = sg.empty((BATCH, MAX_LENGTH), "int32", device)
lengths, stop = sg.empty(BATCH, "int32", device), sg.empty(1, "bool", device)

with sg.record(device) as graph:
    q, k, v = x[:, :HEADS], x[:, HEADS:-KV_HEADS], x[:, -KV_HEADS:]
    attention(q, cache[0], cache[1], out=out, new_k=k, new_v=v)
    sample(x, text, stop, out, embeddings, lengths, grid=BATCH, block=128)


def start():
    x.copy_from(embeddings[1 : 1 + BATCH])
    for array, value in (cache, 0), (text, -1), (lengths, 1), (stop, False):
        array.fill(value)
    # The table has every page that a row may grow into.
    attention.update(lengths, np.arange(BATCH * COLUMNS).reshape(BATCH, COLUMNS))


start()
loop = graph.loop(lengths, stop=stop)
loop.run(1000)  # returns at once: loop.steps follows it, and loop.cancel() ends it
steps, looped = loop.wait(), text.numpy()
print(f"{steps} steps, ended by {loop.reason!r}. Row 0: {looped[0, :steps].tolist()}")

start()
for step in range(steps):
    attention.update(lengths.fill(1 + step))
    graph.replay()
np.testing.assert_array_equal(looped, text.numpy())
assert steps > 0 and loop.reason == ("stop" if END in looped else "pages")
attention.check()
print(f"OK on {attention.device}: the loop wrote what {steps} replays write.")
