"""Find the activation and dropout pairs of a model, and the modules that take their place."""
