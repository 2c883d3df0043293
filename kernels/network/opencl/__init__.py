"""OpenCL kernels for networks, and the rules that turn a layer into launches of them."""
