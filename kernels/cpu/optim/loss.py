"""A head's loss and its gradient."""

from cudacnn.kernels.cpu import sums
from cudacnn.kernels.cpu.jit import maths
from cudacnn.kernels.cpu.jit.control import loop, vectors
from cudacnn.kernels.cpu.jit.kernel import kernel
from cudacnn.kernels.cpu.jit.pointers import Pointer
from cudacnn.kernels.cpu.jit.simd import lane, lane_numbers, splat
from cudacnn.kernels.cpu.jit.values import Value, Variable, minimum, real, where
from cudacnn.kernels.cpu.lowering import Chunks, Context, Step, lower
from cudacnn.kernels.ops import Loss


@lower.register
def _lower(op: Loss, context: Context) -> list[Step]:
    classes = op.logits.channels
    images = Chunks.of_rows(op.logits.size // classes, 8 * classes)
    tensors = op.logits, op.targets, op.target_table, op.step, op.d_logits, op.log, op.loss_scale
    numbers = float(op.smoothing), float(op.weight)
    return [_loss(images.tasks, *tensors, *numbers, images, classes, kind=op.kind)]


@kernel
def _loss(
    task: Value,
    logits: Pointer,
    targets: Pointer,
    target_table: Pointer | None,
    step: Pointer,
    d_logits: Pointer,
    log: Pointer,
    loss_scale: Pointer | None,
    smoothing: Value,
    weight: Value,
    images: Chunks,
    classes: Value,
    *,
    kind: str,
) -> None:
    scale = loss_scale.field("scale")[0] if loss_scale else 1
    uniform = 0.5 if kind == "binary_cross_entropy" else 1 / classes.to(real())

    def one_image(row: Pointer, target: Pointer, d_row: Pointer, log_row: Pointer) -> None:
        labels = [target.field("labels")[i] for i in range(2)]
        top = _argmax(row, classes)
        log_total = maths.log(sums.sum_of_row(classes, lambda c: maths.exp(row.load(c) - row[top])))

        def targets_of(label: Value, c: Value) -> Value:
            """The targets of a vector of classes, before smoothing."""
            if target_table:
                return target_table.load(label * classes + c)
            return where(lane_numbers() == (label - c).to("i32"), splat(1), 0)

        def terms(x: Value, wanted: Value) -> tuple[Value, Value]:
            """The loss of a vector of logits, and its gradient."""
            if kind == "mse":
                error = x - wanted
                return error * error / classes.to(real()), 2 * error / classes.to(real())
            if kind == "cross_entropy":
                log_probability = x - row[top] - log_total
                return -wanted * log_probability, maths.exp(log_probability) - wanted
            log_probability = minimum(x, 0) - maths.log(1 + maths.exp(-maths.absolute(x)))
            return (1 - wanted) * x - log_probability, maths.exp(log_probability) - wanted

        def loss_and_gradient(c: Value) -> tuple[Value, Value]:
            """A vector of classes' loss and gradient, for both labels."""
            loss = gradient = splat(0)
            for i, label in enumerate(labels):
                wanted = smoothing * uniform + (1 - smoothing) * targets_of(label, c)
                share = weight * target.field("weights")[i]
                term, slope = terms(row.load(c), wanted)
                loss += share * term
                gradient += share * slope
            return loss, gradient

        def mistakes(c: Value) -> Value:
            own = targets_of(labels[0], c)
            if kind == "binary_cross_entropy":
                return where((row.load(c) > 0) ^ (own > 0.5), splat(1), 0)
            return where(own > lane(targets_of(labels[0], top), 0), splat(1), 0)

        for c in vectors(classes):
            d_row.store(c, loss_and_gradient(c)[1] * scale, classes - c)
        log_row[0] = sums.sum_of_row(classes, lambda c: loss_and_gradient(c)[0])
        log_row[1] = sums.sum_of_row(classes, mistakes) == 0

    for image in images.items(task):
        log_row = log + 2 * (step.field("slot")[0] * images.total + image)
        one_image(logits + image * classes, targets + image, d_logits + image * classes, log_row)


def _argmax(row: Pointer, count: Value) -> Value:
    """The first of the largest."""
    top, largest = Variable(0), Variable(row[0])
    for index in loop(1, count):
        wins = row[index] > largest.value
        top.value, largest.value = (
            where(wins, index, top.value),
            where(wins, row[index], largest.value),
        )
    return top.value
