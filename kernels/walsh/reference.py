"""Float64 NumPy. Both work along the last axis, whose length N is a power of two.

transform    H(x)[i] = sum over j of (-1)^popcount(i AND j) x[j], so H(H(x)) = N x
convolution  y[i] = sum over j < K of x[i XOR j] k[j], for a kernel of K <= N values
"""

from typing import Any

import numpy as np
import numpy.typing as npt

Floats = npt.NDArray[np.float64]
# Up to here, a K x K matrix is small.
LONGEST_DIRECT_KERNEL = 1024


def transform(values: npt.NDArray[Any]) -> Floats:
    result = np.array(values, np.float64, order="C")
    for stage in range(values.shape[-1].bit_length() - 1):
        low, high = result.reshape(-1, 2, 1 << stage).swapaxes(0, 1)
        low[...], high[...] = low + high, low - high
    return result


def convolve(values: npt.NDArray[Any], kernel: npt.NDArray[Any]) -> Floats:
    """XOR with j < K stays within a block of K values, so the blocks are independent."""
    length = len(kernel)
    blocks = values.reshape(-1, length).astype(np.float64)
    if length <= LONGEST_DIRECT_KERNEL:
        places = np.arange(length)
        result: Floats = blocks @ kernel[places[:, None] ^ places].astype(np.float64)
    else:
        result = transform(transform(blocks) * transform(kernel)) / length
    return result.reshape(values.shape)
