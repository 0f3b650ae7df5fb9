"""Frozen weights in four or eight bits: plain tensors of bytes, which are decoded for each product."""
