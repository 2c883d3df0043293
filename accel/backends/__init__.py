"""One folder for each way to compute. `accel/devices.py` registers them."""

import os

from gatewright.storage.disk_cache import can_be_written

# PyOpenCL fails to build anything if it cannot write its cache. It reads this when it is imported.
if not can_be_written():
    os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
# icd.py may fill this in. Adding a variable then could crash another thread that is reading one.
os.environ.setdefault("POCL_AFFINITY", "")
