"""ComfyUI nodes: thin classes over the package in `python/`.

ComfyUI has a `nodes` module of its own, and the pack's folder may have any name, so every import
of our code is relative.
"""
