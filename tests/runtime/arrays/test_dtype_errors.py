"""An error that lists types lists exactly those that its argument takes."""

import re

import pytest

import stepgraph as sg
from stepgraph.runtime.arrays.dtypes import BY_NAME

from support.commands import refusal

SHAPE = {"query_heads": 2, "kv_heads": 1, "head_dim": 16, "page_size": 4}
LIMITS = SHAPE | {"max_batch": 1, "max_length": 4, "device": "cpu"}


def zeros(*shape, dtype):
    return sg.zeros(shape, dtype if dtype in BY_NAME else "uint8", "cpu")


def attend(function, dtype):
    def call(kind):
        pages = zeros(1, 4, 1, 16, dtype=kind)
        function(zeros(1, 1, 2, 16, dtype=dtype), pages, pages, [[0]], [1], kv_dtype=kind)

    return call


def write(kind):
    new = zeros(1, 1, 16, dtype=kind if kind in ("float16", "float32") else "bfloat16")
    k, v = zeros(2, 1, 4, 1, 16, dtype=kind)
    sg.append(k, v, new, new, [0], kv_dtype=kind)


CALLS = {
    "zeros": lambda kind: sg.zeros(1, kind, "cpu"),
    "view": lambda kind: sg.zeros(8, "uint8", "cpu").view(kind),
    "decode dtype": lambda kind: sg.DecodeAttention(**LIMITS, dtype=kind),
    "decode kv_dtype": lambda kind: sg.DecodeAttention(**LIMITS, kv_dtype=kind),
    "under float32": lambda kind: sg.DecodeAttention(**LIMITS, dtype="float32", kv_dtype=kind),
    "prefill dtype": lambda kind: sg.PrefillAttention(**LIMITS, max_tokens=4, dtype=kind),
    "prefill kv_dtype": lambda kind: sg.PrefillAttention(**LIMITS, max_tokens=4, kv_dtype=kind),
    "sg.decode": attend(sg.decode, "float16"),
    "sg.prefill": attend(sg.prefill, "bfloat16"),
    "sg.append": write,
}


def listed(message):
    return set(re.split(", | or ", re.search("must be (.*), got", message)[1]))


def assert_lists_what_it_takes(call):
    taken, lists = set(), []
    for kind in *BY_NAME, "fp8_ds_mla", "nvfp4", "int4":
        try:
            call(kind)
            taken.add(kind)
        except (TypeError, ValueError) as error:
            if re.search(rf"got '?(torch\.)?{kind}'?$", str(error)):
                lists.append(listed(str(error)))
            else:  # the format was taken, and asks for scales or other head sizes
                assert kind in ("int8", "nvfp4", "fp8_ds_mla")
                taken.add(kind)
    assert lists == [taken] * (len(BY_NAME) + 3 - len(taken))


@pytest.mark.parametrize("name", CALLS)
def test_an_argument(name):
    assert_lists_what_it_takes(CALLS[name])


@pytest.mark.parametrize("argument", ["q_data_type", "kv_data_type", "o_data_type"])
def test_flashinfers_plan(argument, torch):
    from stepgraph.adapters.flashinfer import BatchDecodeWithPagedKVCacheWrapper

    wrapper = BatchDecodeWithPagedKVCacheWrapper(torch.empty(1 << 20, dtype=torch.uint8))
    table = [torch.tensor(x, dtype=torch.int32) for x in ([0, 1], [0], [1])]
    assert_lists_what_it_takes(lambda kind: wrapper.plan(*table, 2, 1, 16, 4, **{argument: kind}))


def test_a_model(tmp_path):
    with pytest.raises(ValueError, match="dtype must be bfloat16 or float32, got 'int4'"):
        sg.Model.load(tmp_path, device="cpu", dtype="int4")


@pytest.mark.parametrize("words", [["inspect"], ["profile"], ["cache", "fill"], ["bench", "sweep"]])
def test_a_command(words):
    place = ["--arch", "sm_90"] if words[0] == "cache" else []
    message = refusal(*words, *place, "--kv-dtype", "int8")
    assert listed(message) == {"bfloat16", "float8_e4m3fn", "float8_e5m2"}
