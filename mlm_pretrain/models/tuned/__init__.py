"""The pieces that the families' tuned passes share."""
