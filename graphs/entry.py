"""What a recording knows of each node."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stepgraph.runtime.driver import check, cu
from stepgraph.runtime.launch import Launch


@dataclass(eq=False, slots=True)
class Entry:
    """Our launch, a Python function on the CPU, or, with neither, another library's node."""

    key: int  # the address of the driver's node; on the CPU, a count
    handle: Any  # the CUgraphNode, or None on the CPU
    scopes: tuple[str, ...]
    switches: tuple[str, ...]  # the optional ones among `scopes`
    launch: Launch | None = None
    function: Callable[[], object] | None = None
    enabled: bool = True

    def run_on_cpu(self) -> None:
        if self.enabled and self.launch is not None:
            self.launch.run(0)
        elif self.enabled and self.function is not None:
            self.function()

    def patch(self, executable: Any) -> None:
        """Gives the node in `executable` the launch's present arguments and grid."""
        assert self.launch is not None
        parameters = self.launch.node_parameters
        result = cu.cuGraphExecKernelNodeSetParams(executable, self.handle, parameters)
        if result[0]:
            check(result)

    def switch(self, executable: Any) -> None:
        check(cu.cuGraphNodeSetEnabled(executable, self.handle, self.enabled))
