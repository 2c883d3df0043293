"""The OpenCL kernels of the 8-bit layers, and their launches."""
