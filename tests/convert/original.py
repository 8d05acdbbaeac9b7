"""CUDA-CNN's forward pass in plain loops, on one C x H x W image. It shares no code with ours."""

import itertools

import numpy as np


def relu(x):
    return np.maximum(x, 0)


def leaky(x):
    return np.where(x > 0, x, 0.1 * x)


def tanh(x):
    return 1.7159 * np.tanh(2 * x / 3)


def softmax(x):
    return np.exp(x) / np.exp(x).sum()


def pool(x, size, skip, largest):
    starts = range(0, x.shape[1], skip)
    y = np.empty((len(x), len(starts), len(starts)))
    for i, j in itertools.product(starts, starts):
        window = x[:, i : i + size, j : j + size]
        y[:, i // skip, j // skip] = window.max((1, 2)) if largest else window.sum((1, 2)) / size**2
    return y


def lrn(x, k, n, alpha, beta):
    y = np.empty_like(x)
    for c in range(len(x)):
        window = x if len(x) < n else x[max(c - n // 2, 0) : c + n // 2 + 1]
        y[c] = x[c] / (k + alpha * (window**2).mean(0)) ** beta
    return y


def windows(x, kernel, padding):
    padded = np.pad(x, [(0, 0), (padding, padding), (padding, padding)])
    return np.lib.stride_tricks.sliding_window_view(padded, (kernel, kernel), (1, 2))


class Weighted:
    """Each layer takes its parameters from the front of a checkpoint's numbers."""

    def __init__(self, numbers):
        self.numbers, self.used = numbers, 0

    def take(self, *shape):
        start, self.used = self.used, self.used + int(np.prod(shape))
        return self.numbers[start : self.used].reshape(shape)

    def convcfm(self, x, kernel, amount, padding):
        patches = windows(x, kernel, padding)
        return np.array(
            [
                np.einsum("cijuv,cuv->ij", patches, self.take(len(x), kernel, kernel)) + self.take()
                for _ in range(amount)
            ]
        )

    def conv(self, x, kernel, padding):
        return np.concatenate([self.convcfm(plane[None], kernel, 1, padding) for plane in x])

    def nin(self, x, amount):
        return np.array(
            [np.tensordot(self.take(len(x)), x, 1) + self.take() for _ in range(amount)]
        )

    def local(self, x, kernel):
        patches, y = windows(x, kernel, kernel // 2), np.empty_like(x)
        for unit in np.ndindex(x.shape):
            y[unit] = (patches[unit] * self.take(kernel, kernel)).sum() + self.take()
        return y

    def one(self, x):
        return self.take(*x.shape) * x + self.take(*x.shape)

    def fc(self, x, units):
        return self.take(units, x.size) @ x.ravel() + self.take(units)
