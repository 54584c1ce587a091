"""Internal: from a model and some devices to ranges, and to the config that serves them."""
