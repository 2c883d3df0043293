"""PipeCNN's local response normalisation, as a factor for every sum of squares.

The coefficients are those of PipeCNN (github.com/doonny/PipeCNN, by Dong Wang and others, under the
Apache License 2.0). They are a fit, not samples of a curve, so nothing else gives its bytes.
"""

import numpy as np

from gatewright.kernels.network.graph import Floats

SIZE = 5
# One segment up to 2 ** 13, then four to an octave up to 2 ** 24.
_EDGES = (1, *(quarters << octave for octave in range(11, 22) for quarters in range(4, 8)), 2**24)
# Each segment's first value, and the change along it.
_SEGMENTS = (
    (0.998312414, -0.107542917),
    (0.892383754, -0.0228535961),
    (0.86953485, -0.0215331074),
    (0.84800148, -0.0203286856),
    (0.827672839, -0.0192268509),
    (0.808269918, -0.0355023555),
    (0.772814274, -0.0320657641),
    (0.740785182, -0.0291245487),
    (0.711686611, -0.0265861843),
    (0.684743345, -0.0468257144),
    (0.638046324, -0.0399817601),
    (0.598139524, -0.0345887206),
    (0.563585758, -0.0302571263),
    (0.532842934, -0.0505149625),
    (0.482570946, -0.0406040773),
    (0.44206658, -0.0334413499),
    (0.408721179, -0.0280826706),
    (0.380120844, -0.0446757674),
    (0.33573398, -0.0340991654),
    (0.301782548, -0.0269894339),
    (0.274896443, -0.0219616648),
    (0.252503395, -0.0337238535),
    (0.21904476, -0.0248195603),
    (0.194367573, -0.0191265568),
    (0.175328508, -0.0152482884),
    (0.159766316, -0.0229016244),
    (0.137073711, -0.016484756),
    (0.120695464, -0.0125042601),
    (0.108253747, -0.00985141005),
    (0.0981965363, -0.0146114165),
    (0.083727248, -0.0103881573),
    (0.0734111518, -0.00781187555),
    (0.0656398684, -0.00611526798),
    (0.0593964309, -0.00900946185),
    (0.0504776016, -0.0063636126),
    (0.0441593528, -0.00476376945),
    (0.0394211933, -0.0037167531),
    (0.0356262848, -0.00545684714),
    (0.0302252062, -0.00384135335),
    (0.0264117531, -0.00286894664),
    (0.0235583857, -0.00223458488),
    (0.0212767795, -0.00327498489),
    (0.0180355646, -0.00230149343),
    (0.0157509129, -0.00171686988),
    (0.0140434261, -0.001336099),
)


def factors(fraction_bits: int) -> Floats:
    """For each sum of the squares of stored values, what the middle one is multiplied by."""
    scale = np.float32(2.0**-fraction_bits)
    edges = np.array(_EDGES, np.float32)
    values, changes = np.array(_SEGMENTS, np.float32).T
    sums = np.arange(SIZE * 128**2 + 1, dtype=np.float32) * scale * scale
    segments = np.searchsorted(edges[1:-1], sums, side="right")
    along = (sums - edges[segments]) * (1 / np.diff(edges))[segments]
    fitted = along * changes[segments] + values[segments]
    return np.where(sums < edges[-1], fitted * scale, np.float32(0))
