"""Activation and dropout as one autograd function. Imports nothing else from the package."""
