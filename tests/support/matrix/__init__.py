"""Every fix, on three real architectures, in every way that a model is run."""
