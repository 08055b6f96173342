"""The commands of `python -m twinstep`, and the specification that they and the tests check."""
