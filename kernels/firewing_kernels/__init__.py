"""Firewing's compiled kernels. A package of their own, so that a checkout's `firewing/` cannot shadow them."""

import mlx.core  # noqa: F401  (loads libmlx, which the extension links to)
