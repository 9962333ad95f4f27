"""Tools that measure, check and package a bundle, and that decode files. Serving needs none of them."""
