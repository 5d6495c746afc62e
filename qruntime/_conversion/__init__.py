"""Converting a model: watching its inputs, spending a bit budget, and making and installing its new weights."""
