"""`measure`, `estimate` and `compare`: what is alive, and which backward node holds it."""
