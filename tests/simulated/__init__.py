"""A simulated CUDA card, for a CUDA build of torch on a Linux machine that has none.

Tensors really are on `cuda:0`, so torch's own device, autocast and optimiser checks apply. Their
storage is host memory, and CPU kernels do the work. It cannot show a fault of a CUDA kernel, of
NCCL or of Triton, nor any speed. It cannot be undone, so each test gets a process of its own.
"""
