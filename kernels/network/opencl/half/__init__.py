"""Networks in float16, on NVIDIA's tensor cores."""
