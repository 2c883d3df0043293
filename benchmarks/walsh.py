"""The Walsh transform and dyadic convolution beside NumPy.

    python benchmarks/walsh.py [--device cpu]

Gatewright's times are for the public functions, with the copies to and from the device. The
target is 5x NumPy's butterflies on a CPU. The same sums can be written as products with small
matrices, which BLAS does far faster, so that is shown too.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.linalg import hadamard

from gatewright.accel.devices import matching_devices
from gatewright.flows import dyadic_convolve, walsh_transform
from gatewright.kernels.walsh import reference

ROUNDS = 5
ERROR_LIMIT = 1e-6
MATRIX_BITS = 6


def butterflies(values: np.ndarray) -> np.ndarray:
    """In float32, between two buffers. Each stage pairs neighbours and writes two halves, which
    is several times faster in NumPy than the usual stages in place."""
    half = values.shape[-1] // 2
    source, buffers = values, (np.empty_like(values), np.empty_like(values))
    for stage in range(half.bit_length()):
        target = buffers[stage % 2]
        np.add(source[..., ::2], source[..., 1::2], out=target[..., :half])
        np.subtract(source[..., ::2], source[..., 1::2], out=target[..., half:])
        source = target
    return source


def textbook(values: np.ndarray) -> np.ndarray:
    """In float32, in place."""
    result = values.copy()
    for stage in range(values.shape[-1].bit_length() - 1):
        low, high = result.reshape(-1, 2, 1 << stage).swapaxes(0, 1)
        difference = low - high
        low += high
        high[...] = difference
    return result


def matrix_products(values: np.ndarray) -> np.ndarray:
    bits = values.shape[-1].bit_length() - 1
    result = values.reshape(-1, 1 << MATRIX_BITS) @ hadamard(1 << MATRIX_BITS, np.float32)
    for done in range(MATRIX_BITS, bits, MATRIX_BITS):
        size = 1 << min(MATRIX_BITS, bits - done)
        result = hadamard(size, np.float32) @ result.reshape(-1, size, 1 << done)
    return result.reshape(values.shape)


def convolve_with(
    transform: Callable[[np.ndarray], np.ndarray], values: np.ndarray, kernel: np.ndarray
) -> np.ndarray:
    """By blocks of the kernel's length, as Gatewright does it."""
    blocks = transform(values.reshape(-1, len(kernel)))
    return transform(blocks * (transform(kernel) / len(kernel))).reshape(values.shape)


def convolve_by_matrix(values: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    places = np.arange(len(kernel))
    return (values.reshape(-1, len(kernel)) @ kernel[places[:, None] ^ places]).ravel()


def compare(title: str, expected: np.ndarray, runs: dict[str, Callable[[], np.ndarray]]) -> None:
    """The best of several interleaved runs, after checking every answer."""
    errors = {
        name: np.linalg.norm(run() - expected) / np.linalg.norm(expected)
        for name, run in runs.items()
    }
    assert max(errors.values()) < ERROR_LIMIT, errors
    seconds = dict.fromkeys(runs, float("inf"))
    for _ in range(ROUNDS):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            seconds[name] = min(seconds[name], time.perf_counter() - start)
    print(title)
    for name, best in seconds.items():
        ratio = best / seconds["Gatewright"]
        print(f"  {name:<28}{1e3 * best:7.1f} ms  {ratio:5.1f}x  error {errors[name]:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = matching_devices(parser.parse_args().device)[0]
    print(f"{device}; NumPy {np.__version__}; best of {ROUNDS}")
    random = np.random.default_rng(0)
    transforms = {"NumPy butterflies, in place": textbook, "NumPy butterflies, halves": butterflies}
    for title, shape in (("2^23 points", (1 << 23,)), ("2,048 x 2^12 points", (2048, 1 << 12))):
        values = random.standard_normal(shape, np.float32)
        runs = {"Gatewright": partial(walsh_transform, values, device=device.id)}
        runs |= {name: partial(transform, values) for name, transform in transforms.items()}
        runs["NumPy matrix products"] = partial(matrix_products, values)
        compare(f"Transform, {title}", reference.transform(values), runs)
    values, kernel = random.random(1 << 23, np.float32), random.random(1 << 7, np.float32)
    runs = {"Gatewright": partial(dyadic_convolve, values, kernel, device=device.id)}
    runs |= {name: partial(convolve_with, way, values, kernel) for name, way in transforms.items()}
    runs["NumPy matrix product"] = partial(convolve_by_matrix, values, kernel)
    compare("Dyadic convolution, 2^23 points with 2^7", reference.convolve(values, kernel), runs)


if __name__ == "__main__":
    main()
