"""Launches that are always enqueued together, as one small graph.

Giving each node its arguments and launching the graph takes the host less time than the launches.
"""

from collections.abc import Sequence

from stepgraph.runtime.bare import as_argument, bare, check_status, stream_argument
from stepgraph.runtime.cuda_graph import begin_capture, last_nodes
from stepgraph.runtime.driver import check, cu
from stepgraph.runtime.launch import Launch
from stepgraph.runtime.streams import Stream


class Bundle:
    def __init__(self, launches: Sequence[Launch]) -> None:
        device = launches[0].device
        stream = Stream(device)
        self._launches = launches  # which own the arguments
        self._nodes = []
        with device.outside_capture():
            begin_capture(stream.handle)
            try:
                for launch in launches:
                    launch.run(stream.handle)
                    (node,) = last_nodes(stream.handle)
                    parameters = launch.node_parameters.getPtr()
                    self._nodes.append((as_argument(node), as_argument(parameters)))
            finally:
                graph = check(cu.cuStreamEndCapture(stream.handle))
                device.release_with(self, cu.cuGraphDestroy, graph)
            executable = check(cu.cuGraphInstantiate(graph, 0))
            device.release_with(self, cu.cuGraphExecDestroy, executable)
        self._executable = as_argument(executable)

    def run(self, stream: int) -> None:
        """As `Launch.run` on each, with their present arguments. No capture can take this."""
        executable = self._executable
        for node, parameters in self._nodes:
            if status := bare.patch_node(executable, node, parameters):
                check_status(status)
        if status := bare.launch_graph(executable, stream_argument(stream)):
            check_status(status)
