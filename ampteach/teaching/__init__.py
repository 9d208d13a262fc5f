"""Internal: figures, tables and widgets. Only this subpackage imports matplotlib or Jupyter."""
