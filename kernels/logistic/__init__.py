"""The logistic-regression gradient: its shape, reference, exact sums and kernels."""
