"""A run's figures, a row for each epoch, as checkpoints and metrics.csv hold them."""

from cudacnn.config.schema import Metric

Row = dict[str, int | float]


def best_row(history: list[Row], metric: Metric) -> Row | None:
    """The best epoch, or None without a validation split. Ties go to the lower loss."""
    sign = -1 if metric == "loss" else 1
    scored = [row for row in history if "val_loss" in row]
    if metric == "last":
        return scored[-1] if scored else None
    return max(scored, key=lambda r: (sign * r[f"val_{metric}"], -r["val_loss"]), default=None)
