"""Panels and exercises for the notebooks."""
