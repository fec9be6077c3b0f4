"""A small decode loop to follow, whose host and device take the times that a test gives them."""

import time

import numpy as np

import stepgraph as sg
from stepgraph.runtime.cuda.device import get_device
from stepgraph.runtime.launch import Launch
from stepgraph.tools.measure.spin import spin_launch
from stepgraph.tools.measure.timing import enqueue

SHAPE = {"query_heads": 32, "kv_heads": 8, "head_dim": 128, "page_size": 16}
TOKEN_BYTES, PAIR_FLOPS = 2 * 8 * 128 * 2, 4 * 32 * 128
KERNEL_US = 100


class Time:
    """On the CPU device it replaces the clock: a spin takes its time, other kernels KERNEL_US."""

    def __init__(self, device, monkeypatch):
        self.real, self.nanoseconds = device != "cpu", 0
        if self.real:
            return
        run = Launch.run

        def timed(launch, stream):
            if launch.template.name == "spin":
                self.nanoseconds += launch.arguments.nanoseconds
            else:
                run(launch, stream)
                self.nanoseconds += 1000 * KERNEL_US

        monkeypatch.setattr(Launch, "run", timed)
        monkeypatch.setattr(time, "perf_counter_ns", lambda: self.nanoseconds)

    def spend(self, microseconds):
        """On the host."""
        if self.real:
            time.sleep(microseconds / 1e6)
        self.nanoseconds += 1000 * microseconds


def spin(device, microseconds):
    enqueue(spin_launch(get_device(device), microseconds))


class Decoder:
    """Each layer is attention and then a spin, which stands for the GEMMs."""

    def __init__(self, device, rows=4, length=64, layers=2, spin_us=0):
        self.device, self.layers, self.spin_us = device, layers, spin_us
        self.attention = sg.DecodeAttention(
            **SHAPE, max_batch=rows, max_length=length, device=device
        )
        self.q, self.out = (sg.zeros((rows, 32, 128), "bfloat16", device) for _ in range(2))
        self.table = np.arange(rows * length // 16).reshape(rows, -1)
        self.pages = sg.zeros((self.table.size, 16, 8, 128), "bfloat16", device)
        self.values = sg.zeros(self.pages.shape, "bfloat16", device)

    def forward(self):
        for layer in range(self.layers):
            with sg.scope(f"layer{layer}"):
                self.attention(self.q, self.pages, self.values, out=self.out)
                if self.spin_us:
                    spin(self.device, self.spin_us)

    def record(self):
        with sg.record(self.device) as graph:
            self.forward()
        return graph

    def update(self, *lengths):
        self.attention.update(np.array(lengths), self.table)
