"""`fuse`: find a model's pairs of activation and dropout, and replace their modules."""
