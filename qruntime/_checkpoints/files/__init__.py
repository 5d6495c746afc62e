"""What every format shares: finding, reading and replacing files, and the entries that a reader makes of them."""
