"""Internal: what the notebooks show and check. Only this subpackage imports matplotlib or Jupyter.

Imports point one way: `display`, `figures`, `widgets`, `notebook`, `exercises`.
"""
