"""A compiler: `python -m gatewright.accel.backends.opencl.compiler_process DEVICE_NUMBER`.

It makes each `Rehearsal` that it reads from standard input, and answers with a byte. It ends as
soon as its input closes.
"""

import mmap
import os
import pickle
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import pyopencl as cl

from gatewright.accel.backends.icd import BUILD_OPTIONS, handles

Rehearsal = tuple[str, str, tuple[int, ...], tuple[int, ...], list[bytes | int]]
"""A program, its kernel, the work-items, their group, and each argument or its buffer's size."""


def _rehearse(queue: cl.CommandQueue, rehearsal: Rehearsal) -> None:
    text, name, items, group, given = rehearsal
    kernel = cl.Kernel(cl.Program(queue.context, text).build(BUILD_OPTIONS), name)
    if queue.device.type & cl.device_type.GPU:  # Its driver has nothing left to compile.
        return

    def zeros(size: int) -> cl.Buffer:
        """They take no memory until they are touched."""
        return cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=mmap.mmap(-1, size))

    arguments = [each if isinstance(each, bytes) else zeros(each) for each in given]
    kernel.set_args(*arguments)
    cl.enqueue_nd_range_kernel(queue, kernel, items, group).wait()


def _answer(done: "Future[None]") -> None:
    os.write(1, b"." if done.exception() is None else b"!")


if __name__ == "__main__":
    commands = cl.CommandQueue(cl.Context([handles()[int(sys.argv[1])]]))
    thread = ThreadPoolExecutor(1)
    with suppress(EOFError, pickle.UnpicklingError, KeyboardInterrupt):
        while True:
            asked = pickle.load(sys.stdin.buffer)
            thread.submit(_rehearse, commands, asked).add_done_callback(_answer)
    os._exit(0)
