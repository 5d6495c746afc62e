"""The Triton code. Each kernel is in the module of its name, and takes its arguments as `launcher` passes them."""
