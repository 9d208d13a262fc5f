"""A cure as the reader gets it: its lines, and what `watch` knows about them."""

import textwrap

from ampteach.diagnose.bisect.patching.edits import Edit, Fp32Argument, Fp32Weights, names_of
from ampteach.diagnose.bisect.patching.handles import statement_that_binds
from ampteach.diagnose.bisect.patching.source import Sources, Statement
from ampteach.diagnose.bisect.reporting.result import Line
from ampteach.diagnose.bisect.searching.search import Cure
from ampteach.diagnose.core.files import cell_number
from ampteach.diagnose.core.precedence import OF_STORED_WEIGHTS
from ampteach.diagnose.report import Finding


def statement_of(edit: Edit, sources: Sources) -> Statement:
    if isinstance(place := edit.place, Statement):
        return place
    source = sources[place.file]
    bound = isinstance(edit, Fp32Weights) and statement_that_binds(edit.place, source)
    bound = bound or (isinstance(edit, Fp32Argument) and source.statement_at(place.line))
    return bound or Statement(place.file, place.line, getattr(place, "end_line", place.line))


def lines_of(cure: Cure, sources: Sources) -> list[Line]:
    lines = []
    for found, edits in cure.edits.items():
        file, first, last = statement_of(found, sources)
        source = textwrap.dedent("".join(sources[file].lines[first - 1 : last])).strip()
        lines.append(Line(file, first, source, names_of(edits), cell_number(file)))
    return sorted(lines, key=lambda line: (line.file, line.line))


def mechanism(
    cure: Cure, sources: Sources, findings: list[Finding], stores_weights: bool
) -> Finding | None:
    """The first finding that lies on a line of the cure, or in one of its modules."""
    statements = [statement_of(found, sources) for found in cure.edits]
    modules = names_of(cure.all())
    for finding in findings:
        library, _, line = (finding.library or ", line 0").rpartition(", line ")
        places = (finding.file, finding.line), (library, int(line))
        is_here = any(statement.holds(*place) for statement in statements for place in places)
        if modules and finding.module:
            is_here = any(f"{finding.module}.".startswith(f"{name}.") for name in modules)
        if is_here or (stores_weights and finding.kind in OF_STORED_WEIGHTS):
            return finding
    return None
