"""An activation and a dropout as one autograd Function. Imports nothing else from the package.

A call passes through these files, in order:

1. `spec` checks the arguments, and looks the activation up in `activations`.
2. `dispatch` refuses a forbidden write, draws the seed, and chooses a path. Compilers and
   transforms leave here, for `traced`.
3. `function` has the autograd Function, which decides what is saved.
4. `launch` checks the tensors' memory, and hands them to the back end that `backends` chose.
5. `cpu`, `cuda` or `reference` computes the result.
"""
