"""A step with your own kernel, in which an array, a number and a switch change between replays."""

from pathlib import Path

import numpy as np
from common import DIM, HEADS, KV_HEADS, PAGE_SIZE, SHAPE, choose_device, dense_attention, random

import stepgraph as sg


def accumulate_on_cpu(residual, x, gain, n):
    residual[:n] += gain * x[:n].astype(np.float32)


accumulate = sg.Kernel(
    Path(__file__).with_suffix(".cu"),
    "accumulate<__nv_bfloat16>",
    {"residual": "float32[n]", "x": "const bfloat16[n]", "gain": "float32", "n": "int32"},
    waits=True,
    cpu=accumulate_on_cpu,
)

PAGES, N = 20, HEADS * DIM
device = choose_device()
attention = sg.DecodeAttention(**SHAPE, max_batch=1, max_length=1024, device=device)
attention.update([PAGES * PAGE_SIZE], [list(range(PAGES))])
keys, values = random(2, PAGES * PAGE_SIZE, KV_HEADS, DIM)
pages = [sg.asarray(x, device).reshape(PAGES, PAGE_SIZE, KV_HEADS, DIM) for x in (keys, values)]
q, out = (sg.zeros((1, HEADS, DIM), "bfloat16", device) for _ in range(2))
residual = sg.zeros(N, "float32", device)

with sg.record(device) as graph:
    with sg.scope("clear", optional=True):
        residual.fill(0)
    attention(sg.named("q", q), *pages, out=out)
    accumulate(residual, out.reshape(N), sg.named("gain", 1.0), N, grid=N // 256, block=256)

for node in graph.nodes:
    print(f"{node.name:12} grid {node.grid} after {[edge.source for edge in node.edges]}")

expected = 0
for gain, clear in (1.0, True), (0.5, False), (-2.0, False), (3.0, True):
    query = random(1, HEADS, DIM)
    graph.replay({"q": sg.asarray(query, device), "gain": gain, "clear": clear})
    expected = (0 if clear else expected) + gain * dense_attention(query[0], keys, values)
    np.testing.assert_allclose(residual.numpy(), expected.ravel(), atol=0.02)

print(f"OK on {attention.device}: four replays, each with its own q and gain.")
