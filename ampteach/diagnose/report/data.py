"""`Finding` and `Report`: their fields, joined with their text, HTML and JSON."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from ampteach.diagnose.core.loop.summary import Headroom
from ampteach.diagnose.report import html, text
from ampteach.diagnose.report import merge as merging
from ampteach.diagnose.report.fields import LISTS, FindingFields, ReportFields, Updates
from ampteach.errors import UsageError

FORMAT_VERSION = 1


class Finding(FindingFields):
    """One fault, at the place where it was born."""

    def __str__(self) -> str:
        return text.of_finding(self)

    def _repr_html_(self) -> str:
        return html.of_finding(self)


class Report(ReportFields[Finding]):
    """`findings` come most important first. `state` says what is usable; `headroom` is by layer."""

    def __repr__(self) -> str:
        return text.of_report(self)

    def _repr_html_(self) -> str:
        return html.of_report(self)

    def to_json(self, path: str | Path | None = None) -> str:
        """The report as JSON, which is also written to `path` if one is given."""
        content = {"format_version": FORMAT_VERSION, **asdict(self)}
        written = json.dumps(content, indent=1, allow_nan=False)
        if path is not None:
            Path(path).write_text(written + "\n", encoding="utf-8")
        return written

    @classmethod
    def merge(cls, reports: Iterable["Report"]) -> "Report":
        """One report from those of several ranks. A finding names the rank where it was born."""
        given = list(reports)
        if not given or not all(isinstance(report, Report) for report in given):
            raise UsageError("merge needs a list of reports; Report.from_json reads a saved one")
        return merging.merge(given)

    @classmethod
    def from_json(cls, text: str) -> "Report":
        try:
            content = json.loads(text)
            if (found := content.pop("format_version")) == FORMAT_VERSION:
                for name in content.keys() & LISTS:
                    content[name] = [Finding(**finding) for finding in content[name]]
                content["headroom"] = [Headroom(**layer) for layer in content["headroom"]]
                content["updates"] = [Updates(**row) for row in content.get("updates", [])]
                return cls(**content)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(f"this is not a report of watch: {error!r}") from error
        raise UsageError(f"this report has format version {found!r}; upgrade ampteach to read it")
