"""The worker side of Dask: one process, one device, state keyed by job."""
