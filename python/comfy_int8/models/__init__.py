"""Models, as short modules over the operators. Activations are float32 on every device."""
