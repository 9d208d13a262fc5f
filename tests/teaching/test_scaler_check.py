import json

import pytest
import torch

from ampteach import bundled
from ampteach.teaching.scaler_check import matches_gradscaler


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ("", "", "Same scale and same weights"),
        ("grad /= self.value", "pass", "your weights differ. GradScaler unscaled"),
        ("        if self.finite:\n", "        if True:\n", "weights differ. GradScaler skipped"),
        ("self.value * 2", "self.value", "your scale is"),
        ("optimizer.step()", "raise NotImplementedError", "Not written yet"),
    ],
)
def test_the_lessons_answer_and_mistakes_in_it(old, new, verdict, capsys):
    book = bundled.folder("notebooks") / "01_floats_and_scaling.ipynb"
    cells = ["".join(cell["source"]) for cell in json.loads(book.read_text("utf-8"))["cells"]]
    source = "".join(cell.rpartition("\n")[0] for cell in cells if cell.startswith("class "))
    assert old in source
    exec(source.replace(old, new), names := {})
    assert matches_gradscaler(names["Answer"], torch.device("cpu")) == (not old)
    assert verdict in capsys.readouterr().out
