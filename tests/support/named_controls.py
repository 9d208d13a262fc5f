"""The controls that a lesson's text tells the reader to use in one of its widgets."""

import re

_NUMBERED = re.compile(r"^\d+\. .+", re.MULTILINE)
_IN_CODE_FONT = re.compile(r"`([A-Za-z_][\w+]*|\d+x\d+)`")  # a name, and no number or expression
_TO_OPEN = re.compile(r"\b(?:open|unfold|expand|press|click) \*([^*]+)\*", re.IGNORECASE)


def named_controls(text):
    """Names in the numbered tasks or, without those, in the last paragraph before the widget."""
    tasks = "\n".join(_NUMBERED.findall(text)) or text.split("\n\n")[-1]
    reset = ["Reset"] if re.search(r"\breset\b", tasks, re.IGNORECASE) else []
    return {*_IN_CODE_FONT.findall(tasks), *_TO_OPEN.findall(text), *reset}
