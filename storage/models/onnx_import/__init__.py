"""Turns ONNX files into networks."""
