"""Networks on disk: ONNX files and Hugging Face ResNets."""
