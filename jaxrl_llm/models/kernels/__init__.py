"""Attention over one device's heads of whole rows, and in `grouped` the experts' matmul.

Each `attend` takes q, k, v and `span_end`, and for a sliding layer also `positions` and a static `window`.
"""
