"""Where it runs: devices, engines and the worker side of Dask. Internal."""
