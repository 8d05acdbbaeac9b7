"""A head's loss and its gradient."""

from cudacnn.kernels.cpu import sums
from cudacnn.kernels.cpu.jit import maths
from cudacnn.kernels.cpu.jit.control import loop, vectors
from cudacnn.kernels.cpu.jit.kernel import kernel
from cudacnn.kernels.cpu.jit.pointers import Pointer
from cudacnn.kernels.cpu.jit.simd import lane_numbers, splat
from cudacnn.kernels.cpu.jit.values import Value, Variable, real, where
from cudacnn.kernels.cpu.lowering import Chunks, Context, Step, lower
from cudacnn.kernels.ops import Loss


@lower.register
def _lower(op: Loss, context: Context) -> list[Step]:
    classes = op.logits.channels
    images = Chunks.of_rows(op.logits.size // classes, 8 * classes)
    tensors = op.logits, op.targets, op.step, op.d_logits, op.log, op.loss_scale
    numbers = float(op.smoothing), float(op.weight)
    return [_loss(images.tasks, *tensors, *numbers, images, classes, kind=op.kind)]


@kernel
def _loss(
    task: Value,
    logits: Pointer,
    targets: Pointer,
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

    def one_image(row: Pointer, target: Pointer, d_row: Pointer, log_row: Pointer) -> None:
        top = _argmax(row, classes)
        log_total = maths.log(sums.sum_of_row(classes, lambda c: maths.exp(row.load(c) - row[top])))

        def loss_and_gradient(c: Value) -> tuple[Value, Value]:
            """The terms of a vector of classes, for both labels."""
            loss = gradient = splat(0)
            for i in range(2):
                is_label = lane_numbers().equals((target.field("labels")[i] - c).to("i32"))
                wanted = smoothing / classes.to(real()) + where(is_label, 1 - smoothing, 0)
                share = weight * target.field("weights")[i]
                if kind == "mse":
                    error = row.load(c) - wanted
                    loss += share * error * error / classes.to(real())
                    gradient += share * 2 * error / classes.to(real())
                else:
                    log_probability = row.load(c) - row[top] - log_total
                    loss -= share * wanted * log_probability
                    gradient += share * (maths.exp(log_probability) - wanted)
            return loss, gradient

        for c in vectors(classes):
            d_row.store(c, loss_and_gradient(c)[1] * scale, classes - c)
        log_row[0] = sums.sum_of_row(classes, lambda c: loss_and_gradient(c)[0])
        log_row[1] = top.equals(target.field("labels")[0])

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
