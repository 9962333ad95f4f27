"""Read input files (plain text, CSV, JSON, Parquet), and write them back with an output field. Start at files.py."""
