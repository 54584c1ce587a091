"""Decides what each step computes, and on which route. Plain Python: no Ray, torch or transformers."""
