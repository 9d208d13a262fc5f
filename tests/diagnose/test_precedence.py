"""The tables that rank the causes agree with the checks that exist."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from ampteach import diagnose
from ampteach.diagnose.core import precedence
from ampteach.diagnose.core.faults import KINDS, Damage, Kind
from ampteach.diagnose.core.loop.check import Check, explains
from ampteach.diagnose.core.precedence import ASKED, ROWS


def test_every_name_in_the_table_is_a_kind():
    named = {name for row in ROWS.values() for name in (*row.hidden_by, *row.replaces)}
    assert named <= set(ROWS) == set(KINDS)


def test_no_kinds_hide_each_other():
    graph = TopologicalSorter({name: row.hidden_by for name, row in ROWS.items()})
    assert set(graph.static_order()) == set(ROWS)


def test_every_method_that_is_to_be_asked_exists():
    subscribed = [
        (subscription.subject.__name__, method.__qualname__)
        for check in Check.registry
        for method in vars(check).values()
        for subscription in getattr(method, "subscriptions", ())
        if subscription.role == "explains"
    ]
    assert sorted(subscribed) == sorted((q, name) for q, names in ASKED.items() for name in names)


def test_what_has_no_row_is_refused():
    with pytest.raises(ValueError, match="new_kind needs a row"):
        Kind("new_kind", "heading", "found when", "fix", "lesson")
    with pytest.raises(ValueError, match="needs a row"):
        explains(Damage)(lambda self, damage: None)


def test_the_groups_hold_only_kinds():
    groups = [value for name, value in vars(precedence).items() if name.isupper()]
    named = [[g] if isinstance(g, str) else g for g in groups if not isinstance(g, dict)]
    assert named and {kind for group in named for kind in group} <= set(KINDS)


@pytest.mark.parametrize("part", ["causes", "symptoms", "trace", "watch", "report", "bisect"])
def test_no_file_spells_a_kind_but_its_own(part):
    for path in (Path(diagnose.__file__).parent / part).rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        calls = (
            n for n in nodes if isinstance(n, ast.Call) and getattr(n.func, "id", "") == "Kind"
        )
        own = {call.args[0].value for call in calls}
        spelled = {node.value for node in nodes if isinstance(node, ast.Constant)} & set(KINDS)
        assert spelled == own, path
