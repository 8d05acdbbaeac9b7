"""The structs that the host passes to a captured step: everything that varies between batches.

The host samples every image's augmentation, so both back ends get the same random choices, and a
test-time view needs only another VIEW record. records.cuh has the same layouts.
"""

import numpy as np

STEP = np.dtype(
    [
        ("live", np.int32),  # the real images; a short batch is filled with copies of one
        ("slot", np.int32),  # the row of the log that this step writes
        ("batch", np.int32),  # the batch's index within the epoch
        ("keep", np.float32),  # gradient accumulation: 0 starts a new sum, 1 adds to it
        ("average", np.float32),  # the decay of the weights' EMA
    ]
)

# One for each group of parameters.
RATE = np.dtype(
    [
        ("rate", np.float32),
        ("momentum", np.float32),
        ("bias_correction1", np.float32),  # Adam's 1 / (1 - beta1^t)
        ("bias_correction2", np.float32),
        ("renormalize", np.int32),  # 1 if Muon rescales the group's weights in this step
    ]
)

# The state of fp16's dynamic loss scaling. Unlike the others, the device changes it; see
# `ops.UnscaleGradients`.
LOSS_SCALE = np.dtype(
    [
        ("scale", np.float32),  # a power of two
        ("good_steps", np.int32),  # without an overflow, since the scale last changed
        ("bad_steps", np.int32),  # with an overflow, in a row, up to and including the latest
        ("skipped_steps", np.int32),  # with an overflow, in the whole run
    ]
)

# One for each image. The weights include the 1 / n of the batch mean, and are 0 for filler images.
TARGET = np.dtype(
    [
        # The image's label, and that of the image mixed into it. See `ops.Loss.target_table`.
        ("labels", np.int32, 2),
        ("weights", np.float32, 2),
        ("key", np.uint32),  # the RNG key of its input noise and dropout
    ]
)

# One for each image, or two where images are mixed. See `ops.Augment`.
VIEW = np.dtype(
    [
        ("image", np.int32),
        ("key", np.uint32),  # the RNG key of its elastic distortion
        ("warp", np.float32, (3, 4)),  # stored (z, y, x) = warp @ output (z, y, x, 1)
    ]
)

# In place of VIEW, where the augmentation is not only geometric. It is over twice as large, and
# filling and copying these records is a large part of the host's work in a step.
EDITED_VIEW = np.dtype(
    [
        *VIEW.descr,
        ("colour", np.float32, (3, 4)),  # (r, g, b) = colour @ (r, g, b, 1)
        ("tone", np.int32),  # one of the TONE_ numbers
        ("tone_level", np.int32),
        ("sharpen", np.float32),
        ("share", np.float32),  # the second view's mixing weight
        ("box", np.int32, 4),  # top, bottom, left, right; half-open, in output pixels
    ]
)

TONE_NONE, TONE_STRETCH, TONE_EQUALIZE, TONE_POSTERIZE, TONE_SOLARIZE = range(5)
