"""stepgraph's nodes in PyTorch's graphs, whole and in pieces as vLLM captures them."""

import pytest

import stepgraph as sg
from stepgraph.runtime import queue

from support.followed import PAIR_FLOPS, Decoder
from support.torch_cuda import captured

pytestmark = pytest.mark.usefixtures("known_limits")


@pytest.fixture
def capture(device, torch, monkeypatch):
    """On the CPU, a stand-in for PyTorch's graphs, in which a queue says that it is capturing."""
    if device == "cuda":
        return lambda work: captured(torch, work)

    class Graph:
        def capture_begin(self): ...
        def capture_end(self): ...
        def replay(self): ...

    def enter(self, real=queue.Queue.__enter__):
        real(self).capturing = True
        return self

    def capture(work):
        (graph := Graph()).capture_begin()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(queue.Queue, "__enter__", enter)
            patch.setattr(queue, "retain_in_capture", lambda *_: None)
            work()
        graph.capture_end()
        return graph

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    return capture


def test_graphs_of_several_sizes_and_in_pieces(device, torch, capture):
    decoder = Decoder(device)
    x, pages = torch.ones(8, device=device), decoder.pages

    def layers(rows):
        for _ in range(2):
            decoder.attention(decoder.q[:rows], pages, pages, out=decoder.out[:rows])
            x.mul_(1)

    with sg.follow(4) as follower:
        decoder.update(1)
        layers(4)
        whole = {rows: capture(lambda rows=rows: layers(rows)) for rows in (2, 4)}
        pieces = [capture(lambda: x.mul_(1)) for _ in range(3)]
        for rows, lengths in (2, (5,)), (4, (6, 2, 1)), (2, (7, 3)):
            decoder.update(*lengths)
            whole[rows].replay()
        decoder.update(8, 4)
        pieces[0].replay()
        for piece in pieces[1:]:
            decoder.attention(decoder.q, pages, pages, out=decoder.out)
            piece.replay()
    found = follower.result
    assert [(x.live_rows, x.recorded_rows) for x in found.steps] == [(1, 2), (3, 4), (2, 2), (2, 4)]
    assert [step.flops for step in found.steps] == [2 * n * PAIR_FLOPS for n in (5, 9, 10, 12)]
    assert {"split", "split#2", "merge#2"} <= {node.name for node in found.nodes}
    if found.method == "cupti":
        assert any("elementwise" in node.kernel for node in found.nodes)


def test_a_graph_captured_before_following_has_rows_and_a_note(device, torch, capture):
    decoder = Decoder(device)
    decoder.update(1)
    graph = capture(decoder.forward)
    with sg.follow() as follower:
        for lengths in (5,), (6, 2):
            decoder.update(*lengths)
            graph.replay()
    found = follower.result
    assert [(x.live_rows, x.recorded_rows, x.bytes) for x in found.steps] == [
        (1, None, None),
        (2, None, None),
    ]
    assert "captured before following began" in found.notes[0]
    assert "item" not in vars(torch.Tensor)
