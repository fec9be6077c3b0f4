"""The families, by `model_type`."""

from stepgraph.engine.families.gemma3_text import GEMMA3_TEXT
from stepgraph.engine.families.gpt_oss import GPT_OSS
from stepgraph.engine.families.llama import LLAMA
from stepgraph.engine.families.mistral import MINISTRAL, MISTRAL
from stepgraph.engine.families.mixtral import MIXTRAL
from stepgraph.engine.families.qwen2 import QWEN2
from stepgraph.engine.families.qwen3 import QWEN3
from stepgraph.engine.families.qwen3_moe import QWEN3_MOE

FAMILIES = {
    "gemma3_text": GEMMA3_TEXT,
    "gpt_oss": GPT_OSS,
    "llama": LLAMA,
    "ministral": MINISTRAL,
    "mistral": MISTRAL,
    "mixtral": MIXTRAL,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "qwen3_moe": QWEN3_MOE,
}
