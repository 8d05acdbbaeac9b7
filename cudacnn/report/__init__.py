"""One self-contained page that says how a run went, and where its model goes wrong."""

from cudacnn.report.page import write_report

__all__ = ["write_report"]
