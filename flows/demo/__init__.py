"""The demo, and the small network that it runs."""
