"""Vitis HLS designs: their sources, memory layouts, and estimates of their size and speed."""
