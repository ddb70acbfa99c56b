"""Attention over one device's heads of whole rows.

Each kernel's `attend` takes q, k, v and `span_end`, and for a sliding layer also `positions` and a static `window`.
"""
