"""From a problem to the kernel that runs it: the backend interface, plugin discovery and selection."""
