"""`fuse`: find a model's pairs of activation and dropout, and make each hold less."""
