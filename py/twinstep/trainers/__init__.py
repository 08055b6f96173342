"""One module for each trainer, with one function: `fuse(trainer, scaler=None)`.

A module imports its own trainer and no other. docs/trainers.md has the recipes.
"""
