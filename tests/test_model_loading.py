"""What `Model.load` reads and refuses, text and chat templates, and the two commands."""

import io
import json
import shutil
import sys

import numpy as np
import pytest
from checkpoints import LLAMA3_ROPE, SIZES, TEMPLATE, libraries, save_random, save_tokenizer
from commands import command, output, python, refusal

import stepgraph as sg
from stepgraph.graphs.model.architecture import read_architecture
from stepgraph.graphs.model.text import Text
from stepgraph.tools.bench.cases import Case
from stepgraph.tools.bench.models import MODELS, decoder_for, random_weights
from stepgraph.tools.bench.problem import Problem

CHAT = [{"role": "system", "content": "Be <brief>."}, {"role": "user", "content": "Où?"}]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = save_random("llama", tmp_path_factory.mktemp("llama"))
    save_tokenizer(folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def reply(folder):
    return sg.Model.load(folder, device="cpu").submit([5, 6], max_tokens=4).wait()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma2"}, "model_type 'gemma2' is not supported"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu' is not supported"),
        ({"attention_bias": True}, "attention_bias True is not supported"),
        ({"mlp_bias": True}, "mlp_bias True is not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config .*awq"),
        ({"rope_scaling": {"type": "yarn"}}, "rope_scaling of type 'yarn' is not supported"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor 0.5"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "low_freq_factor must be a positive"),
        ({"head_dim": 100}, "head_dim 100 is not supported"),
        ({"intermediate_size": 201}, "intermediate_size 201 is not supported"),
        ({"vocab_size": 400000}, "vocab_size 400000 is not supported"),
        ({"num_key_value_heads": 3}, "num_attention_heads 4 is no multiple"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps must be a positive number"),
        ({"vocab_size": 300}, r"embed_tokens.weight has shape \(301, 136\)"),
        ({"num_hidden_layers": 3}, "has no tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "has a tensor 'model.layers.1.* has no place"),
        ({"is_causal": False}, "is_causal False is not supported"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings must be true or false"),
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
        ({"max_batch": 33}, "max_batch must be from 1 to 32"),
        ({"max_length": 513}, "max_length must be from 2 to 512"),
        ({"cache_tokens": 0}, "cache_tokens must be at least 1"),
    ],
)
def test_load_refuses(original, keywords, message):
    with pytest.raises(ValueError, match=message):
        sg.Model.load(original, device="cpu", **keywords)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_settings_left_out_are_those_of_transformers(family):
    _, transformers = libraries()
    sizes = {"hidden_size": 2048, "intermediate_size": 64, "vocab_size": 99}
    given = sizes | {"num_hidden_layers": 30, "num_attention_heads": 32}
    full = transformers.AutoConfig.for_model(family, **given).to_dict()
    assert read_architecture(given | {"model_type": family}) == read_architecture(full)


def test_older_files_give_rope_in_other_keys():
    rope, config = dict(LLAMA3_ROPE), SIZES | {"model_type": "llama"}
    older = config | {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    assert read_architecture(older) == read_architecture(config | {"rope_parameters": LLAMA3_ROPE})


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


def test_the_chat_template_gives_their_tokens(folder):
    theirs = libraries()[1].PreTrainedTokenizerFast.from_pretrained(folder)
    expected = theirs.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert Text(folder).encode_chat(CHAT) == expected
    assert Text(folder).encode("a b c é") == theirs("a b c é")["input_ids"]
    named = [{"name": "tools", "template": "b"}, {"name": "default", "template": TEMPLATE}]
    edit(folder / "tokenizer_config.json", chat_template=named, bos_token={"content": "<s>"})
    assert Text(folder).encode_chat(CHAT) == expected


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_template_that_fails(folder, template, message):
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(ValueError, match=f"chat template failed: .*{message}"):
        Text(folder).encode_chat(CHAT)


def test_text_streams_in_whole_characters(original):
    text = Text(original)
    read = text.reader(text.encode("a"))
    assert [read(each) for each in text.encode(" b語c")[1:]] == [" ", "b", "", "", "語", "c"]
    stray = [*text.encode("é")[1:], 3 + 0x80, *text.encode("ab")[1:]]
    assert "".join(map(read, stray)) == "é\ufffdab"


def test_generate_prints_each_reply_of_a_batch(original, device, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("c a b"))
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


def test_generate_needs_no_pytorch(original):
    arguments = ["generate", str(original), "--prompt", "a", "--max-tokens", "2", "--device", "cpu"]
    code = f"""
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
from stepgraph.tools.cli import main
main({arguments!r})
"""
    assert "tokens/s" in python(code).err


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
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert "pip install 'stepgraph[generate]'" in refused(folder)


def test_bench_model(device, tmp_path):
    options = "--model", "tiny", "--load", "32x40", "--no-baseline", "--device", device
    assert "tiny 32x40: stepgraph" in output("bench", "model", *options, "--json", tmp_path / "a")
    saved = json.loads((tmp_path / "a").read_text())
    assert saved["complete"]
    assert all(each["value"] > 0 for each in saved["measurements"])
    assert "--load must be" in refusal("bench", "model", *options, "--load", "33x8")
    assert "--model must be" in refusal("bench", "model", *options, "--model", "70b")


def test_the_baseline_computes_our_step(torch):
    from stepgraph.tools.bench.model_baseline import Baseline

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
    np.testing.assert_allclose(logits.float(), decoder.logits.numpy(), atol=0.1)  # they are near 1


def test_a_tokenizers_release_with_another_interface_is_refused(tmp_path, monkeypatch):
    (tmp_path / "tokenizer.json").write_text("{}")
    monkeypatch.setattr("tokenizers.__version__", "1.0.0")
    with pytest.raises(ImportError, match=r"tokenizers 1\.0\.0 .* 'tokenizers<1'"):
        Text(tmp_path)
