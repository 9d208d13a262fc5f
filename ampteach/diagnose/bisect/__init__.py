"""`bisect`: run a program again with one thing changed, until its failure has a line and a patch.

    entry, command -> inquiry -> stages/ -> searching/ -> runs -> running/ -> isolation/
                                   |            |
                              reporting/    patching/

It knows no kind of fault. `symptoms` says whether a run has passed, and nothing else decides.
"""
