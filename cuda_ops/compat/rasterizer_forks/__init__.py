"""The interfaces of forks of `diff_gaussian_rasterization`, one module for each.

The forks share the original's import name, and several return different results for the same arguments.
"""
