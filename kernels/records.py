"""What the host tells a captured step: all that differs from one batch to the next.

The host draws every per-image choice, so the back ends share one source of randomness and a
voting view is just another record. records.cuh repeats these layouts.
"""

import numpy as np

STEP = np.dtype(
    [
        ("live", np.int32),  # images that count; the rest of the batch repeats one of them
        ("slot", np.int32),  # the row of the log that this step writes
        ("batch", np.int32),  # its number within the epoch
        ("keep", np.float32),  # 0 starts a new sum of gradients, 1 adds to it
        ("average", np.float32),  # the share of the old weights in the moving average
    ]
)

# One for each group of parameters.
RATE = np.dtype(
    [
        ("rate", np.float32),
        ("momentum", np.float32),
        ("bias_correction1", np.float32),  # Adam's 1 / (1 - beta1^t)
        ("bias_correction2", np.float32),
    ]
)

# One for each image. Weights hold the batch mean's 1 / n, and are 0 past the live images.
TARGET = np.dtype(
    [
        ("labels", np.int32, 2),  # its own, and that of the image mixed in
        ("weights", np.float32, 2),
        ("key", np.uint32),  # of its noise and dropout
    ]
)

# One for each image, or two where images are mixed. See `ops.Augment`.
VIEW = np.dtype(
    [
        ("image", np.int32),
        ("key", np.uint32),  # of its elastic field
        ("warp", np.float32, (3, 4)),  # stored (z, y, x) = warp @ output (z, y, x, 1)
        ("colour", np.float32, (3, 4)),  # (r, g, b) = colour @ (r, g, b, 1)
        ("tone", np.int32),  # one of the TONE_ numbers
        ("tone_level", np.int32),
        ("sharpen", np.float32),
        ("share", np.float32),
        ("box", np.int32, 4),  # top, bottom, left, right; half-open, in output pixels
    ]
)

TONE_NONE, TONE_STRETCH, TONE_EQUALIZE, TONE_POSTERIZE, TONE_SOLARIZE = range(5)
