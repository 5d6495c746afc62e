"""`QTensor`, and what torch's own operators do with one."""
