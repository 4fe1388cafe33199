"""Symbolic links to src/train.py and src/eval.py, so that an installed package includes them."""
