"""`optimize`: read a model into the description that a backend runs in one call, or else compile its step."""
