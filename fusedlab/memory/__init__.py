"""What is alive, and which backward node holds it: measured, or estimated on fake tensors."""
