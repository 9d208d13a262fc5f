"""What a notebook calls to set itself up, to state its results and to show recorded ones."""
