"""`explain` and `watch`: who saved a tensor, who overwrote it, and how to fix that."""
