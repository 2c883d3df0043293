"""Reads PipeCNN's folders: the tables in `layer_config.h`, and the files beside it."""
