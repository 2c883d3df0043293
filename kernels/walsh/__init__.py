"""The fast Walsh transform and dyadic convolution."""
