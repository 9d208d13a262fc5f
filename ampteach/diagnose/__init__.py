"""Internal: `watch`, which observes a training loop and explains what went wrong."""
