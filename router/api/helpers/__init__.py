"""Processes for work whose cost a request's sender chooses. A crash or an overrun there harms nobody else."""
