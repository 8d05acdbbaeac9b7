"""One self-contained page with a run's curves, scores and worst mistakes."""

from cudacnn.report.page import write_folds_report, write_report

__all__ = ["write_folds_report", "write_report"]
