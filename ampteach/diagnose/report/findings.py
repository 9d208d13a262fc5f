"""A fault as the reader gets it: with its source line, its cell, and a fix that they can apply."""

import linecache

from ampteach.diagnose.core.faults import KINDS, Fault
from ampteach.diagnose.core.files import cell_number
from ampteach.diagnose.report.data import Finding


def finding_of(fault: Fault, framework: str | None = None) -> Finding:
    kind, site = KINDS[fault.kind], fault.site
    return Finding(
        kind=fault.kind,
        step=fault.when.step,
        phase=fault.phase,
        module=site.module,
        op=fault.op,
        file=site.file,
        line=site.line,
        cause=fault.cause,
        fix=fault.fix or kind.fix_under.get(framework or "", kind.fix),
        lesson=fault.lesson or kind.lesson,
        source=linecache.getline(site.file or "", site.line or 0).strip(),
        library=site.library and f"{site.library[0]}, line {site.library[1]}",
        operands=list(fault.operands),
        damage=[fault.reached] if fault.reached else [],
        cell=cell_number(site.file),
    )
