"""Kernels that decode, resize and crop JPEG files, to the very pixels that Pillow gives."""
