"""What the kernels share: PTX wrappers, number types, reductions and activations."""
