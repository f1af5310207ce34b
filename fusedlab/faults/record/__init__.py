"""Follow a run, and book each save and each write. Nothing here judges them."""
