"""Other libraries' checkpoints: one reader for each format. `detect` tells which one a checkpoint needs."""
