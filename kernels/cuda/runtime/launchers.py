"""Imports every launcher module, so that each registers its operations with `calls`."""

# ruff: noqa: F401
from cudacnn.kernels.cuda.attention import attention
from cudacnn.kernels.cuda.conv import fprop_dgrad, mix_weights, norm_on_load, wgrad
from cudacnn.kernels.cuda.conv.fft import fft_conv
from cudacnn.kernels.cuda.conv.pooled import pooled
from cudacnn.kernels.cuda.conv.sm90 import back_to_back
from cudacnn.kernels.cuda.elementwise import broadcast, gather, merge, pointwise
from cudacnn.kernels.cuda.folding import folding
from cudacnn.kernels.cuda.input import augment, load_features, next_batch
from cudacnn.kernels.cuda.loss import loss, sparsity
from cudacnn.kernels.cuda.norm import layer_norm, response_norm, statistics
from cudacnn.kernels.cuda.optim import gradients, muon, update
from cudacnn.kernels.cuda.squeeze_excite import squeeze_excite
