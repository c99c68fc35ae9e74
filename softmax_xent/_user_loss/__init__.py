"""Pointwise losses that users write in Python.

`tracing` turns the function into a `graph` of element-wise operations, once. On a GPU, `source`
writes that graph as a C++ functor, `nvrtc` compiles it into the pointwise kernel, and `cache` keeps
the result on disk. Elsewhere, `reference` runs the graph in torch.
"""
