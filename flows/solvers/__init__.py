"""The objective, its curvature, and the methods that minimise it. No I/O, no Dask."""
