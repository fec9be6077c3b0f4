"""Tokenizers, chat templates, end tokens, and a reply's text as it streams."""

import itertools
import json
import logging
import random

import pytest

import stepgraph as sg

from support.checkpoints import TEMPLATE, edit, save_random, save_tokenizer

tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")

CHAT = [{"role": "system", "content": "Be <brief>."}, {"role": "user", "content": "Où?"}]
EACH = "{%% for m in messages %%}%s{%% endfor %%}"


def load(folder):
    return sg.Model.load(folder, device="cpu")


def tokens_of(folder, prompt, **options):
    return list(load(folder).submit(prompt, **options).prompt_tokens)


def their_tokens(folder, chat):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    return theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def rendered(folder, template, chat, variables=None):
    (folder / "chat_template.jinja").write_text(template)
    file = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return file.decode(tokens_of(folder, chat, template=variables), skip_special_tokens=False)


def save_byte_level(folder):
    """As Llama 3's and Qwen's, in which a token may hold parts of two characters."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    words = ["<unk>", "<s>", "</s>", *sorted(byte_level.alphabet()), "©Ã", "Ġo"]
    model = tokenizers.models.BPE({x: n for n, x in enumerate(words)}, [("©", "Ã"), ("Ġ", "o")])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.add_special_tokens(words[:3])
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def test_the_chat_template_gives_their_tokens(folder):
    expected = their_tokens(folder, CHAT)
    assert tokens_of(folder, CHAT) == expected
    assert tokens_of(folder, "a b c é") == [1, 260, 259, 261, 259, 262, 259, 3 + 0xC3, 3 + 0xA9]
    named = [{"name": "tools", "template": "b"}, {"name": "default", "template": TEMPLATE}]
    edit(folder / "tokenizer_config.json", chat_template=named, bos_token={"content": "<s>"})
    assert tokens_of(folder, CHAT) == expected


@pytest.mark.parametrize("file", ["tokenizer_config.json", "added_tokens.json"])
def test_tokens_that_tokenizer_json_lacks(folder, file):
    markers, settings = {"<|start|>": 263, "<|end|>": 264}, folder / "tokenizer_config.json"
    edit(settings, chat_template=EACH % "<|start|>{{ m.content }}<|end|>")
    if file == settings.name:
        added = {n: {"content": text, "special": True} for text, n in markers.items()}
        edit(settings, added_tokens_decoder=added)
    else:
        (folder / file).write_text(json.dumps(markers))
    chat = [{"role": "user", "content": "ab"}]
    assert tokens_of(folder, chat) == their_tokens(folder, chat) == [263, 260, 261, 264]
    assert tokens_of(folder, "<|end|>") == [1, 264]
    assert streamed(folder, [260], [264, 261]) == ("b" if file == settings.name else "<|end|>b")


@pytest.mark.parametrize(
    ("settings", "special", "expression", "text"),
    [
        ({"tokenizer_class": "LlamaTokenizer"}, {}, "bos_token", "<s>"),
        ({"extra_special_tokens": {"turn_token": "<turn>"}}, {}, "turn_token", "<turn>"),
        ({"bos_token": "<s>"}, {"bos_token": "</s>"}, "bos_token", "</s>"),
        ({}, {}, "'é' | tojson(false)", '"é"'),
    ],
)
def test_a_templates_variables(folder, settings, special, expression, text):
    settings = settings | {"chat_template": EACH % ("{{ " + expression + " }}")}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "special_tokens_map.json").write_text(json.dumps(special))
    tokens = tokens_of(folder, CHAT[1:])
    assert tokens == their_tokens(folder, CHAT[1:])
    assert transformers.AutoTokenizer.from_pretrained(folder).decode(tokens) == text


@pytest.mark.parametrize(
    ("variables", "text"),
    [
        (None, "Où?.>"),
        ({"enable_thinking": False, "unread": 1}, "Où?.>quick"),
        ({"tools": [{"name": "f"}]}, "f:Où?.>"),
        ({"add_generation_prompt": False}, "Où?."),
        ({"continue_final_message": True}, "Où?"),
    ],
)
def test_further_variables(folder, variables, text):
    template = (
        "{% for tool in tools or [] %}{{ tool.name }}:{% endfor %}"
        + EACH % "{{ m.content }}."
        + "{{ '>' if add_generation_prompt }}{{ 'quick' if enable_thinking is false }}"
    )
    assert rendered(folder, template, CHAT[1:], variables) == text


def test_tools_choose_the_template_for_them(folder):
    named = [{"name": "tool_use", "template": EACH % "a"}, {"name": "rag", "template": "b"}]
    edit(folder / "tokenizer_config.json", chat_template=named)
    assert tokens_of(folder, CHAT, template={"tools": [{"name": "f"}]}) == [260, 260]


def test_variables_that_are_refused(original):
    model = load(original)
    for name in "tokenize", "chat_template", "messages", "max_length":
        with pytest.raises(ValueError, match=f"template cannot set '{name}'"):
            model.submit(CHAT, template={name: 1})
    with pytest.raises(TypeError, match="template must map"):
        model.submit(CHAT, template="{{ messages }}")
    with pytest.raises(ValueError, match="template is for chat messages"):
        model.submit("a", template={"enable_thinking": False})


def test_using_the_tokenizer_cuts_no_later_prompt(original):
    model, whole = load(original), [1, 260, 259, 261, 259, 262]
    assert model.tokenizer("a b c", truncation=True, max_length=3).input_ids == whole[:3]
    assert list(model.submit("a b c").prompt_tokens) == whole


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_lone_tokenizer_json_is_taken_as_it_is(family, tmp_path):
    save_tokenizer(save_random(family, tmp_path))
    (tmp_path / "tokenizer_config.json").unlink()
    assert tokens_of(tmp_path, "a b c é") == [1, 260, 259, 261, 259, 262, 259, 3 + 0xC3, 3 + 0xA9]


def test_settings_without_a_tokenizer_still_serve_token_ids(folder):
    (folder / "tokenizer.json").unlink()
    request = load(folder).submit([5, 6], max_tokens=3).wait()
    assert (len(request.tokens), request.text) == (3, "")
    assert load(folder).tokenizer is None
    for prompt in "a", CHAT:
        with pytest.raises(ValueError, match="the prompt must be token ids"):
            tokens_of(folder, prompt)


def test_a_class_that_does_not_fit_the_vocabulary_loses_no_spaces(folder):
    expected = save_byte_level(folder).encode("a b o").ids
    edit(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    assert tokens_of(folder, "a b o") == expected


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
    with pytest.raises(ValueError, match=f"chat template failed: .*{message}"):
        rendered(folder, template, CHAT)


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ("{{ m.content | trim }}", "go on"),
        ("{{ m.content + '.' }}", "go on."),
        ("{{ m.content | tojson }}", '"go on"'),
        ("{% if m.content is string %}{{ m.content }}{% endif %}", "go on"),
        ("{% for part in m.content %}[{{ part.text }}]{% endfor %}", "[go][ on]"),
    ],
)
@pytest.mark.parametrize("role", ["user", "tool"])
def test_content_in_parts(folder, role, body, text):
    parts = [{"type": "text", "text": "go"}, {"type": "text", "text": " on"}]
    chat = [{"role": role, "content": parts}]
    assert rendered(folder, EACH % body, chat) == text
    assert chat == [{"role": role, "content": parts}]


def test_a_template_that_reads_parts_of_the_last_message_only(folder):
    chat = [{"role": "user", "content": [{"type": "text", "text": text}]} for text in "ab"]
    assert (
        rendered(folder, EACH % "{{ m.content[0].text if loop.last else m.content }}", chat) == "ab"
    )


@pytest.mark.parametrize("name", ["default", "tool_use"])
def test_templates_in_a_folder_of_their_own(folder, name):
    (templates := folder / "additional_chat_templates").mkdir()
    (templates / f"{name}.jinja").write_text(EACH % "a")
    assert tokens_of(folder, CHAT, template={"tools": [{"name": "f"}]}) == [260, 260]


@pytest.mark.parametrize("file", ["tokenizer_config.json", "config.json"])
def test_mistrals_own_class_gives_way_to_tokenizer_json(folder, file):
    expected = tokens_of(folder, "a b c"), tokens_of(folder, CHAT)
    edit(folder / "tokenizer_config.json", tokenizer_class=None)
    edit(folder / file, tokenizer_class="MistralCommonBackend")
    assert (tokens_of(folder, "a b c"), tokens_of(folder, CHAT)) == expected


def test_a_template_that_reads_parts_in_one_role_only(folder):
    body = "{{ m.content if m.role == 'system' else m.content[0].text }}"
    chat = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in CHAT]
    assert rendered(folder, EACH % body, chat) == "Be <brief>.Où?"


@pytest.mark.parametrize(
    "message",
    [
        {"role": "user", "content": None},
        {"role": "user"},
        {"role": "assistant", "content": None, "tool_calls": None},
        {"role": "user", "content": b"a"},
        {"role": "user", "content": True},
        {"role": "user", "content": {"text": "a"}},
        {"role": "user", "content": [{"type": "text", "text": None}]},
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "image"}]},
        {"role": "tool", "content": None},
        {"role": "tool", "content": {"a": 1}},
    ],
)
@pytest.mark.slow
def test_content_that_is_not_text_is_refused(folder, message):
    with pytest.raises(ValueError, match=f"content of a '{message['role']}' message .* text"):
        rendered(folder, EACH % "{{ m.content | trim }}", [message])


def test_a_tools_call_needs_no_content_and_its_result_may_be_data(folder):
    call = {"role": "assistant", "content": None, "tool_calls": ["f"]}
    body = "{{ m.content | tojson if m.role == 'tool' else m.content }}{{ m.tool_calls | join }}"
    results = [{"role": "tool", "content": each} for each in ({"a": 1}, ["b"])]
    assert rendered(folder, EACH % body, [call, *results]) == 'f{"a": 1}["b"]'


@pytest.mark.parametrize(
    "settings", [{"model_max_length": "4096"}, {"model_max_length": 2}, {"padding_side": "both"}]
)
def test_settings_for_cutting_and_padding_are_not_read(folder, settings, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    expected = tokens_of(folder, "a b c"), tokens_of(folder, CHAT)
    edit(folder / "tokenizer_config.json", **settings)
    assert (tokens_of(folder, "a b c"), tokens_of(folder, CHAT)) == expected
    assert "sequence length" not in caplog.text


def test_the_tokenizers_end_token_stops_a_reply_too(folder):
    def reply(**options):
        request = load(folder).submit([5, 6], max_tokens=8, temperature=2, seed=0, **options).wait()
        return request.tokens, request.reason

    whole, _ = reply()
    end = next(each for each in whole if each < 263)
    name = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).id_to_token(end)
    (folder / "generation_config.json").write_text('{"eos_token_id": 2}')
    edit(folder / "tokenizer_config.json", eos_token=name)
    assert reply() == (whole[: whole.index(end) + 1], "stop")
    assert reply(stop_tokens=[]) == (whole, "length")


@pytest.mark.parametrize(("family", "ends"), [("llama", [2]), ("mistral", [2]), ("qwen2", [])])
def test_an_end_token_left_out_is_that_of_transformers(family, ends, tmp_path):
    path = save_random(family, tmp_path) / "config.json"
    path.write_text(path.read_text().replace("eos_token_id", "unread"))
    assert load(tmp_path)._encoder.text.stop_tokens == ends
    edit(path, eos_token_id=None)
    assert load(tmp_path)._encoder.text.stop_tokens == []


def test_an_end_token_that_the_model_lacks_is_left_out(folder):
    added = {263 + n: {"content": f"<{n}>", "special": True} for n in range(50)}
    edit(folder / "tokenizer_config.json", added_tokens_decoder=added, eos_token="<49>")
    assert len(load(folder).submit("a", max_tokens=2).wait().tokens) == 2


def pieces(model, prompt, tokens):
    """What each token adds to a request's text, and then what its end adds."""
    request, texts = model.submit(prompt, stop_tokens=[]), [""]
    for token in tokens:
        request._reply.take([token])
        texts.append(request.text)
    request.cancel()
    texts.append(request.text)
    assert "".join(request) == request.text
    return [text.removeprefix(before) for before, text in itertools.pairwise(texts)]


def streamed(folder, prompt, tokens):
    return "".join(pieces(load(folder), prompt, tokens))


def byte_tokens(raw):
    return [3 + each for each in raw]


def test_text_streams_in_whole_characters(original):
    tokens = [259, 261, *byte_tokens("語".encode()), 262]
    assert pieces(load(original), "a", tokens) == [" ", "b", "", "", "語", "c", ""]


def test_a_stray_byte_costs_no_other_text(folder):
    content = json.loads((folder / "tokenizer.json").read_text())
    content["model"]["vocab"] |= {"▁g": 263, "▁o": 264, "k": 265}
    (folder / "tokenizer.json").write_text(json.dumps(content))
    assert streamed(folder, "a", [263, *byte_tokens(b"\xc3\xa9\x9f"), 264, 265]) == " gé\ufffd ok"


@pytest.mark.slow
@pytest.mark.parametrize("prompt", ["a", "語語語", "a\ufffd", "a" + "</s>" * 9])
@pytest.mark.parametrize("kind", ["byte fallback", "byte level"])
def test_any_tokens_stream_as_their_bytes_decode(folder, kind, prompt):
    raw = {2: b"", 300: b""}  # a special token, and one that the tokenizer lacks
    if kind == "byte level":
        words = {"a": b"a", "Ġ": b" ", "Ġo": b" o", "©Ã": b"\xa9\xc3"}
        words |= {chr(each): bytes([each]) for each in b"\xc3\xa9\xe8\xaa\xef\xbf\xbd"}
        find = save_byte_level(folder).token_to_id
        raw |= {find(word): each for word, each in words.items()}
    else:
        raw |= {259: b" ", 260: b"a"} | {
            3 + x: bytes([x]) for x in b" \xc3\xa9\xe8\xaa\xef\xbf\xbd"
        }
    model, draw = load(folder), random.Random(0)
    for _ in range(200):
        tokens = draw.choices(list(raw), k=draw.randrange(1, 10))
        expected = b"".join(map(raw.get, tokens)).decode(errors="replace")
        assert "".join(pieces(model, prompt, tokens)) == expected, tokens
