"""Reads a pretrained model's tensors, and moves tensors between parallel layouts."""
