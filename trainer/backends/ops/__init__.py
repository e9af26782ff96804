"""The heavy operations of the training back ends, one module each, written in plain torch.

These are the references that a fused kernel must match. They import neither back end, and `interface.py` lists those
that a kernel can replace. The memory estimate in launcher/checks/plan/activations.py counts what each of them saves for
the backward pass, so keep the two in step.
"""
