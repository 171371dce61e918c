"""The hidden units of a model, found from a trace of it."""
