"""What the accelerate nodes put into a clone of a model, as ComfyUI's own object patches.

Each patch stands in for one method of one module. It hands whatever it does not know to the stock
method. One that restates that method's arithmetic is trusted only once it has agreed with it.
"""
