"""What `torch.compile`, `torch.export` and ONNX export trace in place of the sparse operators' kernels.

`operators` states pooling, sparse convolution and patch attention in PyTorch operators whose shapes do not
depend on the data. `trees` makes a plan a valid input of `torch.export`. `tables` names a plan's tensors.
`onnx_nodes` and `onnx_plan` state the operators and the plan in standard ONNX operators.
"""
