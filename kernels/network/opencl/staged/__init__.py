"""The GPU product that 8-bit and float16 networks share."""
