"""Each loss is planted in a small loop, and must be named first."""

import numpy as np
import pytest

import stepgraph as sg
from stepgraph.kernels.attention.step import PlanState
from stepgraph.runtime.jit import template
from stepgraph.tools.measure.spin import SPIN

from support.followed import SHAPE, Decoder

# Another process's time slices count as a step's GPU time, and can dwarf the planted loss.
pytestmark = [pytest.mark.usefixtures("known_limits"), pytest.mark.alone]
STEP_US = 10_000  # on the device: far more than a GPU's host needs for a step


@pytest.fixture
def decoder(device, clock):
    return Decoder(device, layers=1, spin_us=STEP_US)


def followed(decoder, between=lambda: None, lengths=(9, 9, 9, 9), **options):
    graph = decoder.record()
    with sg.follow(8, **options) as follower:
        for _ in range(8):
            decoder.update(*lengths)
            graph.replay()
            between()
    return follower.result


def kinds(found):
    return [loss.kind for loss in found.losses]


def test_a_healthy_loop_has_no_loss(decoder, clock):
    found = followed(decoder, lambda: clock.spend(STEP_US // 5), lengths=(9, 9, 9))
    assert kinds(found) == []
    assert "Largest loss None." in str(found)


def test_the_host_is_behind(decoder, clock):
    found = followed(decoder, lambda: clock.spend(3 * STEP_US))
    assert kinds(found) == ["host"]
    assert all(step.host_us >= 3 * STEP_US for step in found.steps[1:])
    assert "Largest loss The host is behind" in str(found)


@pytest.mark.parametrize("device", ["cpu"])
def test_one_pause_is_noted_and_hides_no_loss(decoder, clock):
    pauses = iter([0, 0, 100 * STEP_US, *[0] * 5])
    found = followed(decoder, lambda: clock.spend(next(pauses)), lengths=(9,))
    assert kinds(found) == ["padding"]
    assert "ms before step 3. That is not counted" in found.notes[-1]


@pytest.mark.parametrize("node_times", [True, False])
def test_padding(decoder, node_times):
    found = followed(decoder, lengths=(9,), node_times=node_times)
    assert kinds(found) == ["padding"]
    assert "75% of the recorded tokens" in found.losses[0].cause
    assert "several sizes" in found.losses[0].remedy


@pytest.mark.parametrize("device", ["cpu"])
def test_padding_is_no_loss_to_attention_alone(device, clock):
    assert kinds(followed(Decoder(device), lengths=(9,))) == []


@pytest.mark.parametrize("how", ["numpy", "check", "synchronize", "item"])
def test_a_hidden_wait_is_named_with_its_line(decoder, clock, how, device, request):
    token = request.getfixturevalue("torch").zeros(1, device=device) if how == "item" else None
    wait = {
        "numpy": lambda: decoder.out.numpy(),
        "check": lambda: decoder.attention.check(),
        "synchronize": lambda: sg.synchronize(device),
        "item": lambda: token.item(),
    }[how]
    found = followed(decoder, lambda: (wait(), clock.spend(STEP_US // 2)))
    assert kinds(found)[0] == "wait"
    assert f"{__file__}:{wait.__code__.co_firstlineno}," in found.losses[0].cause


def test_a_new_recording_in_the_loop(decoder, clock):
    def between():
        with sg.record(decoder.device):
            decoder.forward()
            clock.spend(3 * STEP_US)

    found = followed(decoder, between)
    assert kinds(found)[0] == "build"
    assert (
        f"7 recordings at {__file__}:{between.__code__.co_firstlineno + 1}" in found.losses[0].cause
    )


def test_a_compile_in_the_loop(decoder, clock, monkeypatch):
    decoder.record()  # loads its kernels
    real = template.compile_source

    def compile_source(source, architecture):
        return clock.spend(3 * STEP_US) if architecture == "slow" else real(source, architecture)

    monkeypatch.setattr(template, "compile_source", compile_source)
    found = followed(decoder, lambda: SPIN.compile("slow"))
    assert kinds(found)[0] == "build"
    assert "7 compiles, the longest of spin" in found.losses[0].cause


@pytest.mark.parametrize("shares", [False, True])
def test_shared_pages_read_many_times(device, clock, shares, monkeypatch):
    monkeypatch.setattr(PlanState, "shares_prefixes", shares)
    rows, length, layers = (4, 32, 1) if device == "cpu" else (16, 8192, 32)
    decoder = Decoder(device, rows, length, layers)
    decoder.table = np.tile(decoder.table[0], (rows, 1))
    found = followed(decoder, lengths=(length,) * rows)
    assert kinds(found) == ["shared_pages"] * (not shares)
    for loss in found.losses:
        assert f"{1 - 1 / rows:.0%} of the keys" in loss.cause
        assert "share_prefixes=True" in loss.remedy


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("invariant", [False, True])
def test_the_remedy_for_shared_pages_clears_the_loss_unless_it_has_no_effect(
    device, clock, invariant
):
    decoder = Decoder(device, 4, 32, 1)
    options = {"share_prefixes": True, "batch_invariant": invariant, "device": device}
    decoder.attention = sg.DecodeAttention(**SHAPE, max_batch=4, max_length=32, **options)
    decoder.table = np.tile(decoder.table[0], (4, 1))
    assert kinds(followed(decoder, lengths=(32,) * 4)) == ["shared_pages"] * invariant


@pytest.mark.parametrize("device", ["cpu"])
def test_losses_are_in_order_of_size(decoder, clock):
    assert kinds(followed(decoder, lambda: clock.spend(14_000), (9,))) == ["padding", "host"]
    assert kinds(followed(decoder, lambda: clock.spend(30_000), (9,))) == ["host", "padding"]
