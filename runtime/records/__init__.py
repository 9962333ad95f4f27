"""Files of texts: plain lines, tables, JSON and Parquet. Each is read, and written back with a field added."""
