"""Launches that are always enqueued together, as one small graph.

Giving each node its arguments and launching the graph takes the host less time than the launches.
"""

from collections.abc import Sequence

from stepgraph.runtime.driver import check, cu
from stepgraph.runtime.launch import Launch
from stepgraph.runtime.streams import Stream

_set_parameters, _launch_graph = cu.cuGraphExecKernelNodeSetParams, cu.cuGraphLaunch


class Bundle:
    def __init__(self, launches: Sequence[Launch]) -> None:
        device = launches[0].device
        stream = Stream(device)
        self._launches = launches  # which own the arguments
        self._nodes = []
        with device.outside_capture():
            relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            check(cu.cuStreamBeginCapture(stream.handle, relaxed))
            try:
                for launch in launches:
                    launch.run(stream.handle)
                    (node,) = check(cu.cuStreamGetCaptureInfo(stream.handle))[3]
                    self._nodes.append((cu.CUgraphNode(int(node)), launch.node_parameters))
            finally:
                graph = check(cu.cuStreamEndCapture(stream.handle))
                device.release_with(self, cu.cuGraphDestroy, graph)
            self._executable = check(cu.cuGraphInstantiate(graph, 0))
            device.release_with(self, cu.cuGraphExecDestroy, self._executable)

    def run(self, stream: int) -> None:
        """As `Launch.run` on each, with their present arguments. No capture can take this."""
        executable = self._executable
        for node, parameters in self._nodes:
            if (result := _set_parameters(executable, node, parameters))[0]:
                check(result)
        if (result := _launch_graph(executable, stream))[0]:
            check(result)
