"""Named arguments and optional scopes."""

from dataclasses import replace

import numpy as np
import pytest

import stepgraph as sg
from stepgraph.runtime.cuda.device import get_device
from stepgraph.runtime.cuda.executable import ExecutableGraph

from support.arrays import assert_same_bits, host, normal, put
from support.attention.problems import Problem
from support.attention.variants import QUANTISED
from support.bad_input import raises_naming
from support.user_kernels import add, axpy, floats, values


def record_add(device):
    out, x = floats(0, device), floats(1, device)
    with sg.record(device) as graph:
        add(sg.named("out", out), sg.named("x", x), sg.named("a", 1.0))
    return graph, out


@pytest.mark.sanitize
def test_values_hold_until_they_are_changed_again(device):
    graph, out = record_add(device)
    for change, total in (
        (None, 1),
        ({"a": 10}, 11),
        ({}, 21),
        ({"x": floats(100, device)}, 1021),
        ({"a": -1, "x": floats(21, device)}, 1000),
    ):
        graph.replay(change)
        assert values(out) == {total}


def test_replays_that_are_still_queued_keep_their_own_values(device):
    graph, _ = record_add(device)
    outs = sg.zeros((200, 8), device=device)
    for step in range(200):
        graph.replay({"out": outs[step], "a": step})
    assert outs.numpy()[:, 0].tolist() == list(range(200))


@pytest.mark.parametrize("library", ["stepgraph", "torch"])
@pytest.mark.slow
def test_rebinding_q_and_out_misses_no_node(device, library, request):
    if library == "torch":
        request.getfixturevalue("torch")
    problem = Problem([1, 0, 17, 3000])  # split writes the short rows, and merge the others
    layer = problem.on(device, library=library)
    layer.update()
    with sg.record(device) as graph:
        layer.launch(q=sg.named("q", layer.q), out=sg.named("out", layer.out), lse=None)
    poison = np.full(problem.out_shape, 77, problem.q.dtype)
    for seed in (1, 2, 3):
        old_out = layer.out
        sg.asarray(layer.q).fill(np.nan)
        sg.asarray(old_out).fill(77)
        problem.q = normal(seed, problem.q.shape)
        layer.q, layer.out = put(problem.q, device, library), put(poison, device, library)
        graph.replay({"q": layer.q, "out": layer.out})
        problem.assert_solved(layer.out)
        assert_same_bits(old_out, poison)


@pytest.mark.parametrize(
    ("geometry", "recorded", "changed"),
    [
        (None, {"scale": 0.1}, {"scale": -0.05}),
        (None, {"soft_cap": 30.0}, {"soft_cap": 1.0}),
        (QUANTISED, {"k_scale": 1.0, "v_scale": 1.0}, {"k_scale": 0.25, "v_scale": 0.5}),
    ],
)
def test_attentions_numbers(device, geometry, recorded, changed):
    shape = {"variant": geometry} if geometry else {}
    layer = Problem([5, 300], **shape, **changed).on(device)
    layer.update()
    with sg.record(device) as graph:
        layer.launch(**{name: sg.named(name, value) for name, value in recorded.items()})
    for name in changed:
        with raises_naming(name):
            graph.replay({name: float("nan")})
    graph.replay(changed)
    layer.verify()


def test_slices_follow_a_named_array_through_chained_layers(device):
    layer = Problem([3, 900]).on(device)
    layer.update()

    def run(chain):
        for i in range(3):
            layer.launch(q=chain[i], out=chain[i + 1])

    recorded, eager, rebound = (
        put(normal(seed, (4, *layer.q.shape)), device) for seed in (0, 1, 1)
    )
    before = host(recorded)
    with sg.record(device) as graph:
        run(sg.named("chain", recorded))
    run(sg.named("chain", eager))
    graph.replay({"chain": rebound})
    assert_same_bits(rebound, eager)
    assert_same_bits(recorded, before)


def test_pages_lengths_and_table_can_be_named(device):
    first, second = (Problem([40, 33], new_tokens=True, seed=seed) for seed in (0, 1))
    second.lengths[1] = 0
    layer = first.on(device)
    other = second.on(device, attention=layer.attention)

    def arrays(layer):
        step = {"lengths": layer.problem.lengths, "table": layer.problem.table}
        return layer.arguments() | {name: put(each, device) for name, each in step.items()}

    with sg.record(device) as graph:
        named = {name: sg.named(name, array) for name, array in arrays(layer).items()}
        layer.attention.update(named.pop("lengths"), named.pop("table"))
        layer.launch(**named)
    graph.replay(arrays(other))
    other.verify()
    layer.assert_cache_as_on_host()


def test_copies_and_fills(device):
    a, b, other = floats(0, device), floats(0, device), floats(0, device)
    with sg.record(device) as graph:
        a.fill(sg.named("value", 1.5))
        sg.named("target", b)[4:].copy_from(a[:4])
    graph.replay({"value": -2, "target": other})
    assert other.numpy().tolist() == [0] * 4 + [-2] * 4
    assert values(b) == {0}


def test_a_grid_and_an_extent(device):
    out, x = floats(0, device), floats(1, device)
    with sg.record(device) as graph:
        axpy(out, x, 1, sg.named("n", 8), grid=sg.named("blocks", 1), block=2)
    graph.replay()
    graph.replay({"blocks": 3})
    graph.replay({"n": 3})
    for name, value in (("blocks", 0), ("blocks", 2.0), ("n", 9)):
        with raises_naming(name):
            graph.replay({name: value})
    assert out.numpy().tolist() == [3, 3, 2, 1, 1, 1, 0, 0]
    assert graph.nodes[0].grid == (3, 1, 1)


def test_optional_scopes_nest_and_keep_values_given_while_off(device):
    out, x = floats(0, device), floats(1, device)
    with sg.record(device) as graph:
        out.fill(0)
        with sg.scope("outer", optional=True):
            add(out, x, sg.named("a", 1))
            with sg.scope("inner", optional=True):
                add(out, x, 10)
        add(out, x, 100)
    for change, total in (
        ({}, 111),
        ({"inner": False}, 101),
        ({"outer": False, "inner": True}, 100),
        ({"a": 2}, 100),
        ({"outer": True}, 112),
    ):
        graph.replay(change)
        assert values(out) == {total}
    with raises_naming("outer"):
        graph.replay({"outer": 0})


@pytest.mark.slow
def test_attention_switched_off_between_two_layers(device):
    first, middle, last = (Problem([2000, 7], new_tokens=True, seed=seed) for seed in range(3))
    layers = [problem.on(device) for problem in (first, middle, last)]
    with sg.record(device) as graph:
        for index, layer in enumerate(layers):
            with sg.scope(f"layer{index}", optional=index == 1):
                layer.launch()
    for layer in layers:
        layer.update()
    graph.replay({"layer1": False})
    assert np.isnan(host(layers[1].out)).all()
    layers[1].assert_cache_as_on_host()
    layers[2].verify()
    graph.replay({"layer1": True})
    for layer in layers:
        layer.verify()


@pytest.mark.parametrize(
    ("message", "make"),
    [
        ("shape", lambda device: sg.zeros(9, device=device)),
        ("dtype", lambda device: sg.zeros(8, "int32", device)),
        ("strides", lambda device: sg.zeros(16, device=device)[::2]),
        ("alignment", lambda device: sg.zeros(9, device=device)[1:]),
        ("array", lambda device: 3.0),
        ("read-only|is on cpu", lambda device: np.frombuffer(bytes(32), np.float32)),
    ],
)
def test_a_refused_replay_changes_nothing(device, message, make):
    graph, out = record_add(device)
    with pytest.raises((TypeError, ValueError), match=rf"values\['x'\].*({message})"):
        graph.replay({"a": 5, "out": floats(0, device), "x": make(device)})
    with pytest.raises(ValueError, match=r"'b'.*'out', 'x', 'a'"):
        graph.replay({"a": 5, "b": 1})
    graph.replay()
    assert values(out) == {1}


def test_a_tensor_is_checked_even_after_a_good_one(device, torch):
    graph, out = record_add(device)
    good = torch.ones(17, device=device)
    graph.replay({"x": good[:8]})
    others = good[1:9], good[:16:2], good[:4], good[:8].int(), good[:8].to("meta")
    for bad in (*others, good[:8]._neg_view()):
        with raises_naming("x"):
            graph.replay({"x": bad})
    assert values(out) == {1}


def test_a_replay_that_fails_on_the_cpu_takes_its_values_back():
    out, failures = floats(0, "cpu"), [lambda: None, lambda: 1 / 0]
    with sg.record("cpu") as graph:
        sg.call(lambda: failures.pop()())
        out.fill(sg.named("value", 1))
    with pytest.raises(ZeroDivisionError):
        graph.replay({"value": 2})
    graph.replay()
    assert values(out) == {1}


@pytest.mark.gpu
def test_only_changed_nodes_are_patched_and_a_failed_patch_is_undone(monkeypatch):
    out, x = floats(0, "cuda"), floats(1, "cuda")
    with sg.record() as graph:
        out.fill(0)
        for name in "abc":
            with sg.scope(name):
                add(out, sg.named("x", x) if name == "b" else x, sg.named(name, 1))
    patched, refused, patch = [], [], ExecutableGraph.patch

    def spy(executable, node, parameters):
        (scopes,) = (x._recorded.scopes for x in graph.nodes if x._recorded.handles[0] is node)
        if scopes in refused:
            raise sg.CudaError(refused.pop())
        patched.extend(scopes)
        patch(executable, node, parameters)

    monkeypatch.setattr(ExecutableGraph, "patch", spy)
    graph.replay({"a": 1, "b": 5, "c": 1, "x": floats(2, "cuda")})
    graph.replay({"b": 5})
    assert patched == ["b"]
    refused.append(("c",))
    with pytest.raises(sg.CudaError):
        graph.replay({"a": 100, "c": 100})
    graph.replay()
    assert values(out) == {12}


def test_a_name_means_one_thing(device):
    x, y = floats(1, device), floats(0, device)
    with sg.record(device) as graph:
        add(y, sg.named("x", x))
        for clash in (
            lambda: add(sg.named("x", y), x),
            lambda: add(y, x, sg.named("x", 1)),
            lambda: sg.scope("x", optional=True).__enter__(),
        ):
            with pytest.raises(ValueError, match="'x' is already given"):
                clash()
        add(y, sg.named("x", x))
    graph.replay({"x": floats(4, device)})
    assert values(y) == {8}


def test_what_a_replay_could_not_change_is_refused(device):
    x = floats(0, device)
    with sg.record(device) as graph:
        with pytest.raises(TypeError, match="another library"):
            sg.named("x", x).__dlpack__()
        with pytest.raises(TypeError, match="named"):
            sg.call(print, sg.named("n", 1))
    assert graph.nodes == ()


def test_only_the_named_one_of_two_arguments_at_one_address_changes(device):
    layer = Problem().on(device)
    layer.update()
    with sg.record(device) as graph:
        layer.launch(q=sg.named("q", layer.out))
    graph.replay({"q": layer.q})
    layer.verify()


def test_an_optional_call_is_never_chained_and_switches_whole(device, monkeypatch):
    layer = Problem([2000, 7]).on(device)
    layer.update()
    place = get_device(device)
    if not place.is_gpu:  # where a chain changes nothing, but is chosen in the same way
        monkeypatch.setattr(place, "properties", replace(place.properties, capability=90))
    with sg.record(device) as graph:
        layer.launch()
        layer.launch()
        with sg.scope("extra", optional=True):
            layer.launch()
            layer.launch()
        layer.launch()
        layer.launch()
    splits = [node._recorded.launch for node in graph.nodes if node.kernel == "split"]
    can = place.properties.programmatic_edges
    expected = [False, can, False, False, False, can]
    assert [bool(each.arguments.chained) for each in splits] == expected
    assert [each.programmatic for each in splits] == expected
    graph.replay({"extra": False})
    assert [node.kernel for node in graph.nodes if not node.enabled] == ["split", "merge"] * 2
    layer.verify()


@pytest.mark.parametrize(
    ("recorded", "taken", "refused"),
    [(0, [8], [1, 2, 4]), (4, [0, 12], [1, 2]), (1, [0, 2, 3], [])],
    ids=["aligned", "just-packed", "unaligned"],
)
@pytest.mark.slow
def test_a_new_out_is_as_aligned_as_the_recorded_stores_need(device, recorded, taken, refused):
    """Offsets are in elements. Results are stored four at a time if `out` allowed it."""
    layer = Problem([2000, 7]).on(device)
    layer.update()

    def out_at(offset):
        flat = sg.empty(layer.out.size + offset, "bfloat16", device).fill(np.nan)
        return flat[offset:].reshape(layer.out.shape)

    out = out_at(recorded)
    with sg.record(device) as graph:
        layer.launch(out=sg.named("out", out))
    assert {x._recorded.launch.arguments.results.packed for x in graph.nodes} == {bool(refused)}
    for offset in refused:
        with pytest.raises(ValueError, match=r"values\['out'\].*alignment"):
            graph.replay({"out": out_at(offset)})
    for offset in taken:
        graph.replay({"out": (out := out_at(offset))})
        layer.problem.assert_solved(out)
