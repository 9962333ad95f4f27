"""The cross caches keep every slot's content through stores, copies and changes of batch size."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from specdec.engines.backends.gpu.caches import PositionMajor
from specdec.engines.backends.gpu.device import HostDevice, host_bytes
from specdec.engines.backends.gpu.shapes import Buckets
from specdec.engines.bundle.manifest import Limits, TensorSpec

NAMES = [f"cross.key.{layer}" for layer in range(5)]
BATCHES = [1, 2, 4, 7]
CELL = 3 * 8  # heads and their size
POISON = -1


class Caches:
    """A block of caches, and what each slot in use should hold, as [tensors, positions, cell]."""

    def __init__(self, tensors_in_transit):
        specs = [TensorSpec(name, "int32", ("source", "batch*3", 8), "cache") for name in NAMES]
        self.block = PositionMajor(specs, BATCHES, source_limit=21)
        self.device = HostDevice()
        nbytes = tensors_in_transit * self.block.tensor_bytes
        self.block.allocate(self.device, self.device.allocate(nbytes), nbytes)
        self.expected = []
        self.draw = np.random.default_rng(0)

    def join(self, length, value=None):
        axes, slot = {"batch": 1, "source": length}, len(self.expected)
        content = self.draw.integers(1, 1000, (len(NAMES), length, CELL)) if value is None else value
        outputs = np.zeros((len(NAMES), self.block.encoded_bytes(axes) // (4 * CELL), CELL), np.int32)
        outputs[:, :length] = content
        self.block.make_room(slot + 1)
        self.block.store(outputs.ctypes.data, axes, axes["batch"], slot)
        self.expected.append(outputs[:, :length])

    def leave(self, slot):
        last = self.expected.pop()
        if slot < len(self.expected):
            self.block.copy_slot(len(self.expected), slot, last.shape[1])
            self.expected[slot] = last

    def read(self, batch):
        """Read [tensors, positions, batch, cell] from the addresses that a pass would be given."""
        self.block.arrange(batch)
        addresses = [self.block.address(name, batch, 0) for name in NAMES]
        assert not any(address % 256 for address in addresses)
        tensors = [host_bytes(address, 21 * batch * CELL * 4).view(np.int32) for address in addresses]
        return np.stack(tensors).reshape(len(NAMES), 21, batch, CELL)


@settings(max_examples=150)
@given(st.integers(1, 6), st.lists(st.tuples(st.sampled_from("jjjlps"), st.integers(0, 20)), max_size=40))
def test_slots_keep_their_content_and_a_cleared_one_leaves_no_trace(tensors_in_transit, actions):
    caches = Caches(tensors_in_transit)
    for action, number in actions:
        used = len(caches.expected)
        fitting = [batch for batch in BATCHES if batch >= used + (action == "p")]
        if action == "j" and used < 7:
            caches.join(number + 1)
        elif action == "l" and used:
            caches.leave(number % used)
        elif action == "p" and fitting:  # a source that overflows, and is moved before its first step fails it
            caches.join(number + 1, POISON)
            caches.read(fitting[number % len(fitting)])
            caches.block.clear_slot(used)
            caches.leave(used)
        elif action == "s":
            found = caches.read(fitting[number % len(fitting)])
            assert POISON not in found
            for slot, content in enumerate(caches.expected):
                assert np.array_equal(found[:, : content.shape[1], slot], content)


def test_the_batch_size_does_not_follow_a_load_that_hovers_at_a_buckets_edge():
    buckets = Buckets({}, Limits(64, 32, 32, (4,), 100), slots=32)

    def step(rows):
        batch = buckets.batch_for(rows)
        assert buckets.batch_for(rows) == batch  # the drafter and the verifier each ask
        buckets.note_step(rows)
        return batch

    assert {step(rows) for rows in [17, 16, 15, 16] * 50} == {32}
    assert [step(16) for _ in range(40)][-1] == 16
    assert [step(rows) for rows in (1, 9, 32)] == [1, 16, 32]
