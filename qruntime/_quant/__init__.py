"""What quantized numbers are: formats, their values, and how they are stored. Plain tensors only."""
