"""Compiles kernels that are written in Python, through LLVM, and runs them on all the cores."""
