"""Rows as the bytes of a file, by its suffix."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq


def as_csv(rows, **dialect):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]), **{"lineterminator": "\n"} | dialect)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def as_parquet(rows):
    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), out, row_group_size=3)
    return out.getvalue()


WRITE = {
    "csv": lambda rows: as_csv(rows).encode(),
    "tsv": lambda rows: as_csv(rows, delimiter="\t").encode(),
    "jsonl": lambda rows: "".join(json.dumps(row) + "\n" for row in rows).encode(),
    "json": lambda rows: json.dumps(rows, indent=2).encode(),
    "parquet": as_parquet,
    "csv.gz": lambda rows: gzip.compress(WRITE["csv"](rows)),
    "json.gz": lambda rows: gzip.compress(json.dumps(rows).encode()),
}
