"""Model folders for the tests, and the logits of stepgraph and of transformers."""

import functools
import json
import os

import numpy as np
import pytest
from ml_dtypes import bfloat16

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

SIZES = {
    "hidden_size": 136,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 301,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 24, "rms_norm_eps": 0.01},
    "qwen2": {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
    "qwen3": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e6, "factor": 2.0}},
}
# Their kernels are not the others', so they have tests of their own.
OTHER_FAMILIES = {
    "qwen3_moe": {
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 96,
        "mlp_only_layers": [],
    },
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 24},
    "gpt_oss": {
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "sliding_window": 24,
        "swiglu_limit": 1.5,
        "max_position_embeddings": 131072,
    },
    "gemma3_text": {  # as its published files have them
        "sliding_window": 24,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 100,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "rope_local_base_freq": 300.0,
        "tie_word_embeddings": True,
    },
}
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
  {% if message.role == 'tool' %}{% continue %}{% endif %}
  {%- generation %}{{ message | tojson }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt and tools is none %}{{ strftime_now('%%') }}{% endif %}"""


def libraries():
    return pytest.importorskip("torch"), pytest.importorskip("transformers")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def _mlp_shapes(family, config, index):
    hidden, width = config["hidden_size"], config["intermediate_size"]
    experts = config.get("num_experts") or config.get("num_local_experts")

    def mlp(prefix, width, names=("gate_proj", "up_proj", "down_proj")):
        shapes = (width, hidden), (width, hidden), (hidden, width)
        return {f"{prefix}.{name}.weight": x for name, x in zip(names, shapes, strict=True)}

    if not experts or index in config.get("mlp_only_layers", ()):
        return mlp("mlp", width)
    if family == "gpt_oss":
        return {
            "mlp.router.weight": (experts, hidden),
            "mlp.router.bias": (experts,),
            "mlp.experts.gate_up_proj": (experts, hidden, 2 * width),
            "mlp.experts.gate_up_proj_bias": (experts, 2 * width),
            "mlp.experts.down_proj": (experts, width, hidden),
            "mlp.experts.down_proj_bias": (experts, hidden),
        }
    mixtral = family == "mixtral"
    block = "block_sparse_moe" if mixtral else "mlp"
    own = (width, ("w1", "w3", "w2")) if mixtral else (config["moe_intermediate_size"],)
    shapes = {f"{block}.gate.weight": (experts, hidden)}
    for expert in range(experts):
        shapes |= mlp(f"{block}.experts.{expert}", *own)
    return shapes


def tensor_shapes(family, config):
    hidden, dim = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim
    layer = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "self_attn.o_proj.weight": (hidden, queries),
    }
    attention = {}
    for name, width in {"q": queries, "k": keys, "v": keys}.items():
        attention[f"self_attn.{name}_proj.weight"] = width, hidden
        if family in ("qwen2", "gpt_oss"):
            attention[f"self_attn.{name}_proj.bias"] = (width,)
        if family in ("qwen3", "qwen3_moe", "gemma3_text") and name != "v":
            attention[f"self_attn.{name}_norm.weight"] = (dim,)
    if family == "gemma3_text":
        layer |= {f"{each}_feedforward_layernorm.weight": (hidden,) for each in ("pre", "post")}
    if family == "gpt_oss":
        attention["self_attn.o_proj.bias"] = (hidden,)
        attention["self_attn.sinks"] = (config["num_attention_heads"],)
    table = config["vocab_size"], hidden
    shapes = {"model.embed_tokens.weight": table, "model.norm.weight": (hidden,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = table
    for index in range(config["num_hidden_layers"]):
        own = layer | _mlp_shapes(family, config, index) | attention
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in own.items()}
    return shapes


def save_random(family, folder, shards=1, seed=0, **changes):
    """Norm weights and biases are far from their defaults, so that leaving one out shows."""
    save = pytest.importorskip("safetensors.numpy").save_file
    config = SIZES | (FAMILIES | OTHER_FAMILIES)[family] | {"model_type": family} | changes
    rng = np.random.default_rng(seed)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {
        name: rng.normal("norm" in name, shape[1] ** -0.5 if shape[1:] else 0.3, shape)
        for name, shape in tensor_shapes(family, config).items()
    }
    files = dict.fromkeys(tensors, "model.safetensors")
    if shards > 1:
        files = {name: f"model-{n % shards}.safetensors" for n, name in enumerate(tensors)}
        index = {"metadata": {}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    for file in set(files.values()):
        held = {name: x.astype(bfloat16) for name, x in tensors.items() if files[name] == file}
        save(held, folder / file, {"format": "pt"})
    return folder


def save_tokenizer(folder):
    """As Llama 2's: a token is a word with its leading space, or else a byte."""
    tokenizers = pytest.importorskip("tokenizers")
    words = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"abc"]
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.add_special_tokens(words[:3])
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    decoders = tokenizers.decoders
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.enable_truncation(4)  # as some files have, and which must not cut a prompt
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@functools.cache
def _hub_failure():
    """One request with a time limit. A download would try again for minutes."""
    try:
        pytest.importorskip("huggingface_hub").model_info(SMOLLM, timeout=5)
    except Exception as error:  # its HTTP library's errors have no common base
        return type(error).__name__
    return None


def smollm():
    """Its name, or with no network a folder: STEPGRAPH_SMOLLM, or an earlier download."""
    if folder := os.environ.get("STEPGRAPH_SMOLLM"):
        return folder
    if not (failure := _hub_failure()):
        return SMOLLM
    cached = pytest.importorskip("huggingface_hub").try_to_load_from_cache
    files = [cached(SMOLLM, name) for name in ("model.safetensors", "tokenizer.json")]
    if not all(isinstance(each, str) for each in files):
        pytest.skip(f"{SMOLLM} needs the network ({failure}), or a folder in STEPGRAPH_SMOLLM")
    return os.path.dirname(files[0])


def save_smollm_start(folder, layers=4, vocabulary=4096):
    """Its real first layers and tokens."""
    source, (_, transformers) = smollm(), libraries()
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="bfloat16")
    model.model.layers = model.model.layers[:layers]
    model.config.num_hidden_layers = len(model.model.layers)
    model.resize_token_embeddings(min(vocabulary, model.config.vocab_size))
    model.save_pretrained(folder)
    return folder


def their_logits(folder, dtype, sequences, steps):
    """[sequence, step, token], for the last `steps` tokens of each sequence."""
    torch, transformers = libraries()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    if model.config.model_type == "gpt_oss":
        for layer in model.model.layers:  # transformers 5.17 clamps at 7, whatever the config says
            layer.mlp.experts.limit = model.config.swiglu_limit
    with torch.no_grad():
        logits = [model(torch.tensor([each[:-1]])).logits[0, -steps:] for each in sequences]
    return torch.stack(logits).float().numpy()


def our_logits(model, prompts, steps):
    """The sampled sequences, and the logits that each of their new tokens was drawn from."""
    requests = [
        model.submit(prompt, max_tokens=steps, temperature=2, seed=seed, stop_tokens=[])
        for seed, prompt in enumerate(prompts)
    ]
    scheduler, logits = model._scheduler, {each._reply: [] for each in requests}
    sampler, results = scheduler.decoder.sampler, scheduler.decoder.sampler.results

    def noting(steps):
        run = scheduler._run
        rows = run._sampling if hasattr(run, "_sampling") else run._rows
        for row, values in zip(rows, sampler.logits.numpy(), strict=False):
            logits[row.reply].append(values)
        return results(steps)

    sampler.results = noting
    while model.step(1):
        pass
    del sampler.results
    sequences = [[*each.prompt_tokens, *each.tokens] for each in requests]
    return sequences, np.array([*logits.values()])[..., : model._encoder.vocab_size]


def has_every_page(model):
    return all(pool.free_pages == pool.pages for pool in model._scheduler.pages.pools.values())
