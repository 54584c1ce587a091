"""Finds the workers, sends them steps and weights, and notices when one fails."""
