"""Plain torch that lets transformers' mixers run on a packed batch, over the paged cache."""
