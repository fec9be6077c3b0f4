"""Bad input to prefill: what the host can see raises, and the rest gives NaN rows."""

import numpy as np
import pytest

from support.arrays import host, put
from support.attention.problems import Problem
from support.attention.variants import PLAIN
from support.bad_input import BAD_STEPS, ROWS, cases, raises_naming


@cases(
    *BAD_STEPS,
    ("query_starts", {"query_starts": None}),
    ("block_table", {"block_table": None}),
    ("block_table", {"block_table": [[1, 2], [*range(3, 12), 17], [13, 14, 15]]}),
    ("block_table", {"block_table": [[1, 2], [-1, *range(4, 13)], [13, 14, 15]]}),
    ("window", {"window": -1}),
    ("causal", {"causal": None}),
)
def test_the_function_raises_for_bad_indices_on_the_host(device, name, change):
    layer = Problem(ROWS, PLAIN, new_tokens=True).on(device)
    with raises_naming(name):
        layer.prefill(**change)
    layer.assert_cache_as_on_host()


def test_an_object_refuses_more_tokens_or_other_pages_than_it_was_made_for(device):
    layer = Problem(ROWS, PLAIN, spare=1).on(device).plan(max_tokens=63)
    with raises_naming("max_tokens"):
        layer.launch()
    with raises_naming("page_size"):
        layer.plan(page_size=32).launch()


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64])
@pytest.mark.parametrize(
    "starts",
    [[1, 20, 60, 63], [0, 60, 20, 63], [0, 20, 60, 64], [0, 20, 63], [[0, 20, 60, 63]]],
    ids=str,
)
@pytest.mark.slow
def test_bad_starts_in_a_later_step_raise_and_leave_the_last_plan(device, starts, dtype):
    layer = Problem(ROWS, PLAIN).on(device).plan()
    layer.launch()
    step = {name: np.asarray(host(value)) for name, value in layer.step.items()}
    layer.attention.update(**step)
    with raises_naming("query_starts"):
        layer.attention.update(**step | {"query_starts": np.array(starts, dtype)})
    layer.out.fill(0)
    layer.launch()
    layer.verify()


def test_starts_go_with_a_flat_q_only(device):
    layer = Problem([(21, 30)] * 3, PLAIN).on(device)
    with raises_naming("query_starts"):
        layer.prefill(q=layer.q.reshape(3, 21, 8, 128), out=None, lse=None)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["k_pages", "out", "new_v"])
def test_an_array_on_another_device_is_refused(name):
    layer = Problem(ROWS, PLAIN, new_tokens=True).on("cuda")
    with raises_naming(name):
        layer.prefill(**{name: host(layer.arguments()[name])})


def run(layer, api):
    layer.prefill() if api == "function" else layer.plan().launch()


@pytest.mark.parametrize("api", ["function", "object"])
@pytest.mark.parametrize("length", [-1, 161, 2**31 - 1, 2**32 + 150])
def test_a_bad_length_on_the_device(device, api, length):
    layer = Problem(ROWS, PLAIN, new_tokens=True).on(device)
    layer.step["lengths"] = put(np.array([20, length, 33]), device)
    run(layer, api)
    layer.verify(failed=[1])


@pytest.mark.sanitize
@pytest.mark.parametrize("api", ["function", "object"])
@pytest.mark.parametrize(("column", "page"), [(0, 17), (5, -1), (9, 2**31 - 1), (7, 2**32 + 1)])
def test_a_live_page_outside_the_cache(device, api, column, page):
    layer = Problem(ROWS, PLAIN, new_tokens=True).on(device)
    table = layer.problem.table.astype(np.int64)
    table[1, column] = page
    layer.step["block_table"] = put(table, device)
    run(layer, api)
    layer.verify(failed=[1])


@pytest.mark.sanitize
def test_a_row_that_ends_past_q(device):
    layer = Problem(ROWS, PLAIN, new_tokens=True).on(device)
    layer.step["query_starts"] = put(np.array([0, 20, 60, 70]), device)
    layer.plan(max_tokens=70).launch()
    layer.verify(failed=[2])


@pytest.mark.slow
@pytest.mark.sanitize
@pytest.mark.parametrize(
    "starts", [[1, 20, 60, 63], [0, 60, 20, 63], [0, -5, 60, 63], [0, 20, 60, 64]], ids=str
)
def test_starts_out_of_order_or_past_max_tokens_fail_every_row(device, starts):
    layer = Problem(ROWS, PLAIN, new_tokens=True).on(device)
    layer.step["query_starts"] = put(np.array(starts), device)
    for api in "function", "object":
        layer.out.fill(0)
        run(layer, api)
        layer.verify(failed=[0, 1, 2])
    layer.attention.update(**layer.take_step().step)
    layer.launch()
    layer.verify()
