"""`lean`: use less activation memory, by recomputing in backward what is cheap to compute."""
