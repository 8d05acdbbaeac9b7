"""A small set of operations, and back ends that run lists of them."""
