"""Internal: the record of a run, the bundled data and the small models."""
