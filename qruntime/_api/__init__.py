"""The public functions. They take QTensors and loose arguments, add gradients, and call the ops."""
