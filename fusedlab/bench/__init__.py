"""The benchmark: variants timed in turn within one run, so that their ratios hold."""
