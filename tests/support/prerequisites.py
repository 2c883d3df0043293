"""What a test needs from the machine."""

import os

import pytest


def require(present, reason):
    """Skip on a machine that lacks something. CI installs it all, so there it is a failure."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
