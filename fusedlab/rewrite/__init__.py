"""`fuse`: find each activation that feeds a dropout, and make the two save less for backward.

1. `candidates` finds the activations and dropouts, and pairs them in an `nn.Sequential`.
2. For any other model, `trial` finds the pairs by running it on an example.
3. `plan` decides which modules gain from a change.
4. `fuse` gives each of those a `forward` from `forwards`.
"""
