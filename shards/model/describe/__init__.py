"""Turns transformers' layers into specs for the tuned backends.

A spec must claim every parameter and buffer of its module, as the loader must fill each. A module that holds anything
else computes something unknown, so it is `Undescribed`. What leaves no trace in a module comes from the `Family`.
"""
