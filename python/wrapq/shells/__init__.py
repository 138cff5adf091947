"""Thin `nn.Module`s over the C++ wrappers."""
