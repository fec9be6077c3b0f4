"""A step with PyTorch layers around the attention, all in one graph."""

import torch
from common import DIM, HEADS, KV_HEADS, PAGE_SIZE, SHAPE, choose_device
from torch.nn.functional import scaled_dot_product_attention

import stepgraph as sg

BATCH, COLUMNS, STEPS, WIDTH = 3, 2, 20, 256
PARTS = HEADS, KV_HEADS, KV_HEADS

device = choose_device(torch.cuda.is_available())
like = {"device": device, "dtype": torch.bfloat16}
torch.manual_seed(0)
torch.set_grad_enabled(False)
norm = torch.nn.RMSNorm(WIDTH, **like)
project = torch.nn.Linear(WIDTH, sum(PARTS) * DIM, **like)
combine = torch.nn.Linear(HEADS * DIM, WIDTH, **like)

attention = sg.DecodeAttention(**SHAPE, max_batch=BATCH, max_length=256, device=device)
table = torch.arange(BATCH * COLUMNS, device=device).view(BATCH, COLUMNS)
k_pages, v_pages = torch.zeros(2, BATCH * COLUMNS, PAGE_SIZE, KV_HEADS, DIM, **like)
x = torch.zeros(BATCH, WIDTH, **like)
qkv = torch.zeros(BATCH, sum(PARTS), DIM, **like)
out = torch.zeros(BATCH, HEADS, DIM, **like)


def before():
    qkv.copy_(project(norm(x)).view_as(qkv))  # the graph keeps the temporaries' memory


def after():
    x.add_(combine(out.flatten(1)))


def step():
    # On a GPU, before() and after() would do. sg.call lets the CPU device record them too.
    sg.call(before)
    q, k, v = qkv.split(PARTS, dim=1)
    attention(q, k_pages, v_pages, out=out, new_k=k, new_v=v)
    sg.call(after)


step()  # PyTorch starts cuBLAS on first use, which cannot be recorded. All rows are still empty.
with sg.record(device) as graph:
    step()

history = []
for length in range(1, STEPS + 1):
    token = torch.randn(BATCH, WIDTH, **like)
    x.copy_(token)
    attention.update([length] * BATCH, table)
    graph.replay()

    history.append(project(norm(token)).view_as(qkv).float())
    q, k, v = torch.stack(history, dim=2).split(PARTS, dim=1)
    dense = scaled_dot_product_attention(q[:, :, -1:], k, v, enable_gqa=True)
    expected = token + combine(dense.flatten(1).to(x.dtype))
    torch.testing.assert_close(x, expected, atol=0.02, rtol=0.02)

attention.check()
print(f"OK on {attention.device}: {STEPS} steps of {len(graph.nodes)} nodes match PyTorch.")
