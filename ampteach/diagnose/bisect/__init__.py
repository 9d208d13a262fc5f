"""`bisect`: run a program again with one thing changed, until its failure has a line and a patch.

    entry, command -> inquiry -> controls, cost, search -> runs -> running/ (in isolation/)
                         |                         | places -> patching/
                      verdicts, answer -> result -> display

It knows no kind of fault. `symptoms` says whether a run has passed, and nothing else decides.
"""
