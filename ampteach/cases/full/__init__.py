"""The cases on the threads' own architectures: the same training code, with another task."""
