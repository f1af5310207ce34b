"""`lean`: hold less for backward, by computing again what is cheap to compute."""
