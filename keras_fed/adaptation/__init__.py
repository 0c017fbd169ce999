"""Fits Keras's preprocessing layers to clients' data, from summaries that merge. Not public, apart from `kf.adapt`.

`passes.py` is `fed.adapt`, and `single_layer.py` is `kf.adapt`. Both ask clients for statistics (`request.py`), which
are one summary per layer (`summaries.py`), and then give each layer its result (`layers.py`).
"""
