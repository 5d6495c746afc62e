"""The Triton code. Each kernel is in the module of its name, and takes its result first."""
