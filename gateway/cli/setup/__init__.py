"""The work of `enroll` and `doctor`."""
