"""`explain` and `watch`: who saved a tensor, who overwrote it, and the change that mends it."""
