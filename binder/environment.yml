# After creating it: pip install --no-deps -e .
# binder/environment.yml is a copy, since repo2docker reads no other.
name: fusedlab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch-cpu=2.13
  - numba=0.68
  - numpy>=2.4
  - jupyterlab>=4.6
  - ipywidgets=8.1
  - matplotlib-base=3.11
  - scikit-learn=1.9
  - pytest>=9
  - nbval=0.11
  - pip
