"""Findings as sentences, as text and HTML, and as pictures."""
