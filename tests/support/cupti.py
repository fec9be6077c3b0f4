"""A fake of cupti-python, which reports the records that a test gives it."""

from types import SimpleNamespace

RECORDED, EXECUTABLE, ANOTHER = 2, 3, 9  # graphs' ids
EPOCH = 1_700_000_000_000_000_000  # ns: too large for a float64 to hold exactly


class Cupti:
    ActivityKind = SimpleNamespace(CONCURRENT_KERNEL=10, MEMCPY=1, MEMCPY2=22, MEMSET=2)
    cuptiError = type("cuptiError", (Exception,), {})

    def __init__(self):
        self.enabled, self.subscribers, self.records = set(), [], []
        self.activity_enable, self.activity_disable = self.enabled.add, self.enabled.discard
        self.unsubscribe = self.subscribers.remove

    def subscribe(self, callback, data):
        if self.subscribers:
            raise self.cuptiError("ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED")
        self.subscribers.append(callback)
        return callback

    def activity_register_callbacks(self, wanted, completed):
        self.completed = completed

    def activity_flush_all(self, flag):
        self.completed(self.records)
        self.records = []

    def get_graph_exec_id(self, executable):
        return EXECUTABLE

    def get_graph_node_id(self, node):
        return RECORDED << 32 | node

    def ran(self, node, start, end, graph=EXECUTABLE):
        span = {"start": EPOCH + start, "end": EPOCH + end}
        self.records.append(SimpleNamespace(kind=10, graph_node_id=graph << 32 | node, **span))
