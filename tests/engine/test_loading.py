"""What `Model.load` reads and refuses, and the two commands."""

import fnmatch
import io
import json
import shutil
import sys

import numpy as np
import pytest

import stepgraph as sg
from stepgraph.engine.loading.architecture import read_model
from stepgraph.engine.loading.config import parse_config
from stepgraph.tools.bench.suites.model import decoder_for
from stepgraph.tools.bench.suites.models import MODELS, random_weights
from stepgraph.tools.measure.cases import Case
from stepgraph.tools.measure.problem import Problem

from support.checkpoints import FAMILIES, LLAMA3_ROPE, SIZES, edit, save_random
from support.commands import command, output, python, refusal


def reply(folder, **keywords):
    return sg.Model.load(folder, device="cpu", **keywords).submit([5, 6], max_tokens=4).wait()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma2"}, "model_type 'gemma2' is not supported"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu' is not supported"),
        ({"attention_bias": True}, "attention_bias True is not supported"),
        ({"mlp_bias": True}, "mlp_bias True is not supported"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config: .*hqq"),
        (
            {"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [1]}},
            "rope_scaling of type 'longrope' is not supported",
        ),
        ({"rope_scaling": {"type": "yarn", "factor": -2.0}}, "factor must be a positive number"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor 0.5"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "config.json: .*low_freq_factor"),
        ({"head_dim": 100}, "head_dim 100 is not supported"),
        ({"intermediate_size": 201}, "intermediate_size 201 is not supported"),
        ({"vocab_size": 400000}, "vocab_size 400000 is not supported"),
        ({"num_key_value_heads": 3}, "num_attention_heads 4 is no multiple"),
        ({"rms_norm_eps": "small"}, "config.json: .*rms_norm_eps"),
        ({"rms_norm_eps": -1.0}, "rms_norm_eps must be a positive number"),
        ({"model_type": "qwen2", "num_hidden_layers": 10**12}, "num_hidden_layers must be at most"),
        ({"vocab_size": 300}, r"embed_tokens.weight has shape \(301, 136\)"),
        ({"num_hidden_layers": 3}, "has no tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "has a tensor 'model.layers.1.* has no place"),
        ({"is_causal": False}, "is_causal False is not supported"),
        ({"tie_word_embeddings": "false"}, "config.json: .*tie_word_embeddings"),
        ({"tie_word_embeddings": 2}, "config.json: .*tie_word_embeddings"),
        ({"hidden_size": "136"}, "hidden_size must be a positive integer"),
        ({"tie_word_embeddings": False}, "has no tensor lm_head.weight"),
    ],
)
def test_a_setting_is_refused_by_name(folder, changes, message):
    edit(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        sg.Model.load(folder, device="cpu")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"dtype": "float16"}, "dtype must be bfloat16 or float32"),
        ({"max_batch": 513}, "max_batch must be from 1 to 512"),
        ({"kv_dtype": "float8_e4m3fn"}, "with dtype float32, kv_dtype"),
        ({"max_length": 513}, "max_length must be from 2 to 512"),
        ({"cache_tokens": 0}, "cache_tokens must be at least 1"),
    ],
)
def test_load_refuses(original, keywords, message):
    with pytest.raises(ValueError, match=message):
        sg.Model.load(original, device="cpu", **keywords)


def architecture(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return read_model(folder / "config.json")[1]


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", (32, 64, None, 2048)),
        ("mistral", (8, 64, 4096, 131072)),
        ("qwen2", (32, 64, None, 32768)),
        ("qwen3", (32, 128, None, 32768)),
    ],
)
def test_settings_left_out_are_those_of_transformers(family, expected, tmp_path):
    found = architecture(tmp_path, {"model_type": family, "hidden_size": 2048})
    assert (found.kv_heads, found.head_dim, found.windows[-1], found.max_positions) == expected


def test_older_files_give_rope_in_other_keys(tmp_path):
    rope, config = dict(LLAMA3_ROPE), SIZES | {"model_type": "llama"}
    older = config | {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    newer = config | {"rope_parameters": LLAMA3_ROPE}
    assert architecture(tmp_path, older) == architecture(tmp_path, newer)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"hidden_act": "swish"},
        {"architectures": ["LlamaModel"]},
        {"architectures": []},
        {"hidden_act": None, "attention_bias": None, "auto_map": None},
        {"torch_dtype": "auto", "initializer_range": 1, "bos_token_id": [1]},
    ],
)
def test_settings_that_change_nothing(folder, changes):
    expected = reply(folder).tokens
    edit(folder / "config.json", **changes)
    assert reply(folder).tokens == expected


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"tie_word_embeddings": 1}, {"tie_word_embeddings": True}),
        ({"tie_word_embeddings": 0}, {"tie_word_embeddings": False}),
        ({"rms_norm_eps": 1}, {"rms_norm_eps": 1.0}),
        ({"use_sliding_window": 1}, {"use_sliding_window": True}),
        ({"use_sliding_window": 0}, {"use_sliding_window": False}),
        ({"sliding_window": False}, {"sliding_window": None}),
        ({"max_window_layers": None}, {"max_window_layers": 0}),
        ({"num_key_value_heads": None}, {"num_key_value_heads": 4}),
        ({"attention_bias": 0, "mlp_bias": 0, "pretraining_tp": 1.0}, {}),
        ({"output_attentions": True, "attn_implementation": "sdpa", "use_return_dict": True}, {}),
    ],
    ids=str,
)
def test_values_that_were_released_but_transformers_refuses(family, written, meant, tmp_path):
    config = SIZES | FAMILIES[family] | {"model_type": family}
    assert architecture(tmp_path, config | written) == architecture(tmp_path, config | meant)


def test_with_a_head_dim_the_heads_need_not_divide_hidden_size(tmp_path):
    found = architecture(tmp_path, SIZES | {"model_type": "llama", "num_attention_heads": 6})
    assert (found.hidden_size, found.query_heads, found.head_dim) == (136, 6, 64)


def test_any_familys_config_may_have_a_number_for_a_flag_or_a_float():
    text = {"model_type": "gemma3_text", "attention_bias": 0, "rms_norm_eps": 1, "use_cache": None}
    config = parse_config({"model_type": "gemma3", "text_config": text}).text_config
    assert repr((config.attention_bias, config.rms_norm_eps)) == "(False, 1.0)"


@pytest.mark.parametrize("family", ["mistral", "qwen2"])
def test_a_bias_setting_that_the_family_does_not_read(family, tmp_path):
    expected = reply(save_random(family, tmp_path)).tokens
    edit(tmp_path / "config.json", attention_bias=True, mlp_bias=True)
    assert reply(tmp_path).tokens == expected


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_tensors_saved_without_their_prefix(family, tmp_path):
    files, path = pytest.importorskip("safetensors.numpy"), tmp_path / "model.safetensors"
    expected = reply(save_random(family, tmp_path)).tokens
    tensors = {name.removeprefix("model."): x for name, x in files.load_file(path).items()}
    files.save_file(tensors, path)
    assert reply(tmp_path).tokens == expected
    files.save_file(tensors | {"layers.0.mlp.up_proj.bias": tensors["norm.weight"]}, path)
    with pytest.raises(ValueError, match=r"up_proj\.bias', for which config\.json has no place"):
        reply(tmp_path)


def test_no_code_of_the_models_runs(folder):
    expected = reply(folder).text
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit(folder / "config.json", auto_map={"AutoConfig": "own.Config"}, tokenizer_class="Own")
    assert reply(folder).text == expected
    classes = {"AutoTokenizer": ["own.Own", "own.Own"]}
    edit(folder / "tokenizer_config.json", auto_map=classes, tokenizer_class="Own")
    assert reply(folder).text == expected
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("shard", ["model.safetensors-0000{}-of-00003.safetensors", "part[{}].st"])
def test_a_download_takes_the_shards_of_the_index_from_one_revision(shard, tmp_path, monkeypatch):
    (hub := tmp_path / "hub").mkdir()
    expected = reply(save_random("llama", hub, shards=3)).tokens
    index = (hub / "model.safetensors.index.json").read_text()
    for n in range(3):
        (hub / f"model-{n}.safetensors").rename(hub / shard.format(n))
        index = index.replace(f"model-{n}.safetensors", shard.format(n))
    (hub / "model.safetensors.index.json").write_text(index)
    unwanted = {"model-old.safetensors", "pytorch_model.bin", "modeling.py"}
    for name in unwanted:
        (hub / name).touch()
    heads = iter("abc")  # the branch moves each time that it is looked up

    def download(name, allow_patterns, revision=None):
        (snapshot := tmp_path / "snapshots" / (revision or next(heads) * 40)).mkdir(
            parents=True, exist_ok=True
        )
        for path in hub.iterdir():
            if any(fnmatch.fnmatch(path.name, each) for each in allow_patterns):
                shutil.copy(path, snapshot)
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert reply("someone/model").tokens == expected
    (snapshot,) = (tmp_path / "snapshots").iterdir()
    assert not unwanted & {each.name for each in snapshot.iterdir()}


@pytest.mark.slow
def test_a_revision_is_that_of_the_settings_and_the_weights(tmp_path, monkeypatch):
    commits = {"main": "a" * 40, "v1": "b" * 40}
    for seed, commit in enumerate(commits.values()):
        (tmp_path / commit).mkdir()
        save_random("llama", tmp_path / commit, seed=seed)

    def download(name, allow_patterns, revision=None):
        return str(tmp_path / commits.get(revision or "main", revision))

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    old = tmp_path / commits["v1"]
    assert reply("some/model", revision="v1").tokens == reply(old).tokens
    assert reply("some/model").tokens != reply(old).tokens
    with pytest.raises(ValueError, match=r"revision is for a Hugging Face name, but .* a folder"):
        reply(old, revision="v1")
    with pytest.raises(ValueError, match="revision must be a branch, a tag or a commit, got 1"):
        reply("some/model", revision=1)
    flags = "--prompt", "a", "--device", "cpu", "--revision", "v1"
    assert "revision is for" in refusal("generate", old, *flags)


def test_damaged_and_missing_weights(folder):
    file, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged or incomplete"):
        reply(folder)
    file.rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="other formats are not read"):
        reply(folder)
    index.write_text(json.dumps({"weight_map": {"lm_head.weight": "../model.safetensors"}}))
    with pytest.raises(ValueError, match="must name files of the same folder"):
        reply(folder)


@pytest.mark.slow
def test_tensors_of_other_types_and_names(folder):
    files = pytest.importorskip("safetensors.numpy")
    expected, tensors = reply(folder).tokens, files.load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight").astype(np.float32)
    tensors["model.norm.weight"] = tensors["model.norm.weight"].astype(np.float16)
    files.save_file(tensors, folder / "model.safetensors")
    assert reply(folder).tokens == expected
    tensors["model.norm.weight"] = tensors["model.norm.weight"].astype(np.int8)
    files.save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"model\.norm\.weight is I8"):
        reply(folder)


def test_the_generation_settings_name_the_stop_tokens(folder):
    tokens = reply(folder).tokens
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, tokens[0]]}))
    stopped = reply(folder)
    assert (stopped.tokens, stopped.reason, stopped.text) == (tokens[:1], "stop", "")


def pipe(monkeypatch, raw, encoding="utf-8"):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(raw), encoding))


@pytest.mark.slow
@pytest.mark.parametrize("locale", ["utf-8", "cp1252"])
def test_a_prompts_byte_order_mark_is_no_part_of_it(original, locale, monkeypatch):
    prompts, submit = [], sg.Model.submit
    monkeypatch.setattr(
        sg.Model, "submit", lambda m, x, **k: prompts.append(x) or submit(m, x, **k)
    )
    generate = "generate", original, "--device", "cpu", "--max-tokens", 1, "--prompt"
    pipe(monkeypatch, "\ufeffOù?\ufeff".encode(), locale)
    output(*generate, "-", "--raw")
    output(*generate, "\ufeffWhy?", "--system", "\ufeffa")
    chat = [{"role": "system", "content": "a"}, {"role": "user", "content": "Why?"}]
    assert prompts == ["Où?\ufeff", chat]
    for raw, message in (
        ("Why?".encode("utf-16"), "standard input: not utf-8 text, at byte 0"),
        ("Où?".encode("cp1252"), "standard input: not utf-8 text, at byte 1"),
        ("\ufeff".encode(), "standard input, which is empty"),
    ):
        pipe(monkeypatch, raw, locale)
        assert message in refusal(*generate, "-")


@pytest.mark.slow
def test_generate_prints_each_reply_of_a_batch(original, device, monkeypatch):
    pipe(monkeypatch, b"c a b")
    options = "--max-tokens", 20, "--temperature", 0.5, "--seed", 7, "--dtype", "float32", "--raw"
    prompts = "--prompt", "a b", "--prompt", "-", "--prompt", "é"
    ran = command("generate", original, *prompts, *options, "--device", device)
    assert ran.status == 0, ran.err
    assert all(each.isprintable() or each.isspace() or each > "\x9f" for each in ran.out)
    model = sg.Model.load(original, device=device, dtype="float32", max_batch=3)
    replies = [
        "".join(model.submit(prompt, max_tokens=20, temperature=0.5, seed=seed))
        for seed, prompt in enumerate(["a b", "c a b", "é"], 7)
    ]
    shown = "\n\n".join(replies) + "\n"
    for code in {*range(32), *range(127, 160)} - {ord("\t"), ord("\n")}:
        shown = shown.replace(chr(code), ascii(chr(code))[1:-1])
    assert ran.out == shown
    assert "tokens/s" in ran.err


@pytest.mark.slow
def test_generate_needs_no_pytorch(original):
    arguments = ["generate", str(original), "--prompt", "a", "--max-tokens", "2", "--device", "cpu"]
    code = f"""
import sys
sys.modules["torch"] = None
from stepgraph.tools.cli.main import main
main({arguments!r})
"""
    notes = python(code).err
    assert "tokens/s" in notes
    assert "PyTorch" not in notes


@pytest.mark.slow
def test_transformers_is_imported_only_for_a_model_that_may_load(folder):
    edit(folder / "config.json", model_type="gemma2")
    code = f"""
import sys, pytest, stepgraph as sg, stepgraph.tools.bench.suites.model, stepgraph.tools.cli.main
with pytest.raises(ValueError, match="gemma2"):
    sg.Model.load({str(folder)!r}, device="cpu")
print("transformers" in sys.modules)
"""
    assert python(code).out == "False\n"


def test_generate_refuses(folder, monkeypatch):
    def refused(model, *options):
        ran = command("generate", model, "--prompt", "a", "--device", "cpu", *options)
        assert ran.status == 2
        return ran.err

    assert "there is no folder" in refused(folder / "missing")
    assert "is a file" in refused(folder / "config.json")
    assert "could not be downloaded" in refused("not a name")
    assert "top_p must be" in refused(folder, "--top-p", 2)
    assert "--system needs" in refused(folder, "--raw", "--system", "b")
    assert "not valid Unicode" in refused(folder, "--prompt", "\udcff")
    monkeypatch.setattr("transformers.__version__", "4.57.0")
    assert "transformers 4.57.0 is too old" in refused(folder)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install 'stepgraph[generate]'" in refused(folder)


@pytest.mark.slow
def test_bench_model(device, tmp_path):
    options = "--model", "tiny", "--load", "32x40", "--no-baseline", "--device", device
    assert "tiny 32x40: stepgraph" in output("bench", "model", *options, "--json", tmp_path / "a")
    saved = json.loads((tmp_path / "a").read_text())
    assert saved["complete"]
    assert all(each["value"] > 0 for each in saved["measurements"])
    assert "--load must be" in refusal("bench", "model", *options, "--load", "513x8")
    assert "--model must be" in refusal("bench", "model", *options, "--model", "70b")


@pytest.mark.slow
def test_the_baseline_computes_our_step(torch):
    from stepgraph.tools.bench.peers.model import Baseline

    problem = Problem(Case("tiny", ((3, 20),), head_dim=8), "cpu")
    weights = random_weights(MODELS["tiny"], problem.device)
    decoder = decoder_for(weights, problem)
    decoder.graph.replay()
    baseline = Baseline(weights)
    baseline.prepare(problem)
    data = baseline._data

    def attend(layer):
        sg.decode(data.q, *data.caches[layer], data.table, data.lengths, out=data.out[layer])

    with torch.compiler.set_stance("force_eager"):
        logits = baseline._step(attend, torch.arange(3))
    np.testing.assert_allclose(
        logits.float(), decoder.sampler.logits.numpy(), atol=0.1
    )  # they are near 1
