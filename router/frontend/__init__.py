"""A front end's side of generation: its requests, their text, and its link to the router."""
