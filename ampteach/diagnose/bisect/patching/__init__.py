"""Cures as edits of source code. A run that tests a cure executes the edited code itself."""
