"""Attention over one device's heads of a row, and the experts' matmul.

`xla`, `triton` and `mosaic` are flash attention: each is a `flash.Kernel`. `splash` wraps a library's kernel, and has
an `attend` that takes whole rows. `grouped` and `grouped_triton` are the experts'. The `paged` ones are the sampler's.
"""
