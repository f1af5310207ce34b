"""`--diff` and `--fix`: edits from the syntax tree, each proved by running the program again."""
