"""Engines that run a network on a device."""
