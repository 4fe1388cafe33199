"""Other packages' interfaces, implemented with the operators of cuda_ops."""
