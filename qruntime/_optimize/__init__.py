"""`optimize`: put a program, or another fast path, in place of a model's forward."""
