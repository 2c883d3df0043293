"""Image sets: finding, decoding and labelling them, and keeping the answers about them."""
