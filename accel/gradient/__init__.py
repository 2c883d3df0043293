"""Engines that hold rows on a device and compute their gradient and loss."""
