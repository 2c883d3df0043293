"""Turns a float32 network into an 8-bit one, given what its tensors held on some images."""
