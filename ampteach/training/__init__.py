"""Internal: what the cases train with, and the record of a run (`record.py`).

Imports point one way: `distributed`, `networks`, `tasks`, `measurements`, `record`.
"""
