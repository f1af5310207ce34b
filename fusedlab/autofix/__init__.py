"""`explain --diff` and `--fix`: edit the program, run it again, and offer only what was run.

`search` proves a patch, from the candidates in `edits`. `choices` ranks the `repairs` of a stale
graph. Each run is a `trial`, which `rerun` forks and `isolate` cuts off from the world.
"""
