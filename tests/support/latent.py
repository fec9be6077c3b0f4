"""Latent pages as tensors, for the adapters' tests."""

from support.tensors import attend, attend_rows, integers, random, torch

HEADS, DIM, VALUE_DIM, PAGE_SIZE = 16, 576, 512, 64  # DeepSeek V3's, on one of eight GPUs
SCALE = 0.06


class LatentPages:
    """Shuffled pages, with room for `columns` of them in each row."""

    def __init__(self, device, rows, columns=2):
        self.k = random(device, rows * columns + 1, PAGE_SIZE, 1, DIM)
        self.table = 1 + torch.randperm(rows * columns).view(rows, columns).int().to(device)

    def rows(self, lengths):
        rows = zip(self.table.long(), lengths, strict=True)
        return [self.k[pages].flatten(0, 1)[:n] for pages, n in rows]


def attend_latent(q, keys, **options):
    """`(out, lse)` of a batch, from each row's keys."""
    return attend_rows(q, keys, [each[..., :VALUE_DIM] for each in keys], **options)


def attend_ragged(q, keys, rows, **options):
    """The same for `rows` of `(queries, length)`, whose queries lie end to end."""
    pairs = zip(q.split([count for count, _ in rows]), keys, strict=True)
    found = [attend(own, k, k[..., :VALUE_DIM], **options) for own, k in pairs]
    return [torch.cat(each) for each in zip(*found, strict=True)]


def latent_plan(pages, rows, causal=True):
    """The arguments of `plan` in FlashInfer's MLA wrapper, for rows of `(queries, length)`."""
    queries, lengths = (integers(pages.k.device, each) for each in zip(*rows, strict=True))
    counts = (lengths + PAGE_SIZE - 1) // PAGE_SIZE
    indices = torch.cat([row[:n] for row, n in zip(pages.table, counts, strict=True)])
    offsets = [torch.cat((x[:1] * 0, x.cumsum(0).int())) for x in (queries, counts)]
    sizes = HEADS, VALUE_DIM, DIM - VALUE_DIM, PAGE_SIZE
    return *offsets, indices, lengths, *sizes, causal, SCALE, torch.bfloat16, pages.k.dtype


def records(k):
    """DeepSeek V3.2's 656 bytes for each token of `k`, and the real values that they hold."""
    blocks, tail = (
        k[..., :VALUE_DIM].cpu().float().unflatten(-1, (4, 128)),
        k[..., VALUE_DIM:].cpu(),
    )
    scales = blocks.abs().amax(-1) / 448
    narrow = (blocks / scales[..., None]).to(torch.float8_e4m3fn)
    parts = narrow.flatten(-2), scales, tail.contiguous()
    real = torch.cat([(narrow.float() * scales[..., None]).flatten(-2), tail.float()], -1)
    return torch.cat([each.view(torch.uint8) for each in parts], -1).to(k.device), real


def top_slots(k, *shape):
    """Distinct slots of the pages `k` along the last axis, of which every fifth is -1."""
    slots = torch.rand(*shape[:-1], k.shape[0] * k.shape[1]).argsort(-1)[..., : shape[-1]]
    slots[..., 2::5] = -1
    return slots.int().contiguous().to(k.device)


def gathered(real, slots):
    """The keys of each query."""
    return [real.cpu().flatten(0, 1)[each[each >= 0]] for each in slots.cpu().flatten(0, -2).long()]
