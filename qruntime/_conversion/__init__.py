"""Converting a model: calibrating it, choosing each layer's format, and making and installing its new weights."""
