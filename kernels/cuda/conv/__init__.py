"""Convolution as implicit GEMM: fprop, dgrad and wgrad."""
