"""A plain decode loop: one recording serves a batch whose rows join, grow and leave."""

import numpy as np
from common import DIM, HEADS, KV_HEADS, PAGE_SIZE, SHAPE, choose_device, dense_attention, random

import stepgraph as sg

LAYERS, BATCH, PAGES, STEPS = 2, 4, 16, 40
LIVES = {"a": range(0, 25), "b": range(5, 40), "c": range(30, 40)}  # the steps of each sequence

device = choose_device()
attention = sg.DecodeAttention(**SHAPE, max_batch=BATCH, max_length=256, device=device)
pool = sg.PagePool(PAGES, PAGE_SIZE)
cache = sg.empty((LAYERS, 2, PAGES, PAGE_SIZE, KV_HEADS, DIM), "bfloat16", device)
q = sg.empty((LAYERS, BATCH, HEADS, DIM), "bfloat16", device)
kv = sg.empty((LAYERS, 2, BATCH, KV_HEADS, DIM), "bfloat16", device)
out = sg.empty(q.shape, "bfloat16", device)

with sg.record(device) as graph:
    for i in range(LAYERS):
        attention(q[i], cache[i, 0], cache[i, 1], out=out[i], new_k=kv[i, 0], new_v=kv[i, 1])

history = {name: [] for name in LIVES}
for step in range(STEPS):
    batch = [name for name, life in LIVES.items() if step in life]
    for name in batch:
        if name not in pool:
            pool.add(name)
        pool.grow(name)
    queries, tokens = random(*q.shape), random(*kv.shape)  # a model would compute these
    q.copy_from(queries)
    kv.copy_from(tokens)

    attention.update(*pool.tables(batch))
    graph.replay()

    results = out.numpy().astype(float)
    for row, name in enumerate(batch):
        history[name].append(tokens[:, :, row])
        for i, (keys, values) in enumerate(np.stack(history[name], axis=2)):
            expected = dense_attention(queries[i, row], keys, values)
            np.testing.assert_allclose(results[i, row], expected, atol=0.03)
        if step == LIVES[name][-1]:
            pool.free(name)

attention.check()
print(f"OK on {attention.device}: {STEPS} steps match dense attention.")
