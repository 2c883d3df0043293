"""Tables: reading the files people have, and the zarr datasets that training runs on."""
