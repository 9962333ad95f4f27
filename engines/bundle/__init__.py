"""A bundle on disk: its manifest, its files, and the signatures of its graphs."""
