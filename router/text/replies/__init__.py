"""Tool calls, reasoning and constrained decoding, on the text side. No Ray."""
