"""The families, by `model_type`."""

from stepgraph.engine.families.gemma3_text import GEMMA3_TEXT
from stepgraph.engine.families.llama import LLAMA
from stepgraph.engine.families.mistral import MINISTRAL, MISTRAL
from stepgraph.engine.families.qwen2 import QWEN2
from stepgraph.engine.families.qwen3 import QWEN3

FAMILIES = {
    "gemma3_text": GEMMA3_TEXT,
    "llama": LLAMA,
    "ministral": MINISTRAL,
    "mistral": MISTRAL,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
}
