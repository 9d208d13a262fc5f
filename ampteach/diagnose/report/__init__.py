"""What `watch` found: the ledger that collects it, and the data with its text, HTML and JSON."""

from ampteach.diagnose.core.loop.summary import Headroom
from ampteach.diagnose.report.data import Finding, Report
from ampteach.diagnose.report.fields import Updates

__all__ = ["Finding", "Headroom", "Report", "Updates"]
