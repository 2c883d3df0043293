"""Timing a device's valid tiles, and remembering the fastest."""
