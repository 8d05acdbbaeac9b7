"""Convolution by FFT."""
