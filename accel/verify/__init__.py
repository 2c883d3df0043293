"""Qualifies a device: every kernel that it offers, against its reference."""
