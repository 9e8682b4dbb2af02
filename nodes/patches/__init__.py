"""What the accelerate nodes put into a clone of a model, as ComfyUI's own object patches.

Each patch stands in for one method of one module. It hands whatever it does not know to the stock
method, and is trusted only once it has agreed with that method.
"""
