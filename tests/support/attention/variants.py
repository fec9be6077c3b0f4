"""The kernel variants that tests share. Each new one costs the GPU run a compile."""

from dataclasses import dataclass

from support.arrays import DTYPES, FP8

DS_MLA = "fp8_ds_mla"


@dataclass(frozen=True)
class Variant:
    query_heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    value_dim: int | None = None
    page_size: int = 16
    dtype: str = "bfloat16"
    kv_dtype: str | None = None
    query_tokens: int = 1
    soft_cap: bool = False
    alibi: bool = False
    aligned: bool = True
    latent: bool = False

    def keywords(self):
        """Those that an attention object's constructor takes."""
        names = ["query_heads", "kv_heads", "head_dim", "value_dim", "page_size"]
        names += ["dtype", "kv_dtype", *(["query_tokens"] if self.query_tokens > 1 else [])]
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    @property
    def layouts(self):
        """The cache layouts that prefill reads with this variant's kernel."""
        if self.latent:
            return ("token_major", "head_major")
        if self.aligned:
            return ("token_major", "head_major", "joint", "side_by_side")
        whole_chunks = self.head_dim * DTYPES[self.kv_dtype or self.dtype].itemsize % 16 == 0
        return ("unaligned", "classic" if whole_chunks else "token_major")

    def __str__(self):
        dims = f"d{self.head_dim}" + (f"v{self.value_dim}" if self.value_dim else "")
        flags = {
            f"p{self.page_size}": self.page_size != 16,
            f"t{self.query_tokens}": self.query_tokens > 1,
            "fp8": self.kv_dtype,
            "cap": self.soft_cap,
            "alibi": self.alibi,
            "unaligned": not self.aligned,
            "latent": self.latent,
            "records": self.kv_dtype == DS_MLA,
        }
        heads = f"{self.query_heads}over{self.kv_heads}"
        return "-".join([heads, dims, self.dtype, *filter(flags.get, flags)])


STANDARD = Variant()
HALF = Variant(dtype="float16")
SINGLE = Variant(dtype="float32")
QUANTISED = Variant(kv_dtype=FP8)
DRAFT = Variant(query_tokens=4)
NARROW = Variant(4, 1)  # the standard ratio, for long rows and large batches

# With fewer heads, for prefill's many queries.
PLAIN = Variant(8, 2)
PLAIN_FP8 = Variant(8, 2, kv_dtype=FP8)
HALF_MQA = Variant(8, 1, 64, dtype="float16")
SINGLE_SCORED = Variant(4, 2, 64, dtype="float32", soft_cap=True, alibi=True)
SCORED = Variant(28, 4, soft_cap=True, alibi=True)
UNALIGNED = Variant(3, 3, 96, aligned=False)
BACKWARD_VARIANTS = (
    PLAIN,
    HALF_MQA,
    SINGLE_SCORED,
    SCORED,
    UNALIGNED,
    Variant(4, 2, 256),
    Variant(2, 2, 192, 128, dtype="float16"),
)
PREFILL_VARIANTS = (
    *BACKWARD_VARIANTS,
    PLAIN_FP8,
    Variant(40, 8, 40, alibi=True),
    Variant(71, 1, 72, dtype="float16", kv_dtype=FP8, soft_cap=True, aligned=False),
    Variant(64, 1, 80),
    Variant(2, 1, 112, 256, dtype="float32", aligned=False),
)

LATENT = Variant(16, 1, 576, 512, page_size=64, latent=True)
LATENT_FP8 = Variant(16, 1, 576, 512, page_size=64, kv_dtype=FP8, latent=True)
LATENT_MANY = Variant(128, 1, 576, 512, latent=True)
RECORDS = Variant(16, 1, 576, 512, page_size=64, kv_dtype=DS_MLA, latent=True)
WIDE = Variant(8, 2, 512)
WIDE_VARIANTS = (
    LATENT,
    LATENT_FP8,
    LATENT_MANY,
    RECORDS,
    Variant(20, 1, 320, 256, page_size=5, latent=True),
    Variant(1, 1, 512, 512, page_size=1, dtype="float16", latent=True),
    WIDE,
    Variant(6, 2, 264, 328, page_size=24),
)
FORWARD_VARIANTS = *PREFILL_VARIANTS, *WIDE_VARIANTS
