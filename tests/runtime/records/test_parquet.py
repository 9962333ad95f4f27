"""A Parquet file gains columns, and all that it had reads back the same in Arrow, pandas and DuckDB.

parquet-testing.tar.xz holds small files from the Apache Software Foundation's parquet-testing, under the Apache
License 2.0. Spark, Impala, Arrow and others wrote them.
"""

import datetime
import io
import json
import tarfile
from pathlib import Path

import duckdb
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.tables import as_parquet

from specdec.runtime import InputError
from specdec.runtime.records import parquet_columns
from specdec.runtime.records.files import open_records
from specdec.runtime.records.record import Fields

with tarfile.open(Path(__file__).with_name("parquet-testing.tar.xz")) as archive:
    PUBLIC = {Path(each.name).name: archive.extractfile(each).read() for each in archive if ".parquet" in each.name}
ENCRYPTED = PUBLIC.pop("encrypt_columns_plaintext_footer.parquet.encrypted")
SPARKS_KEY = b"org.apache.spark.sql.parquet.row.metadata"


def with_column(content):
    """The file with a column `added`, and that column's cells."""
    metadata = pq.read_metadata(io.BytesIO(content))
    rows = sum(metadata.row_group(index).num_rows for index in range(metadata.num_row_groups))
    cells = [None if row % 3 == 1 else "é" * row for row in range(rows)]
    output = io.BytesIO()
    parquet_columns.write_with_columns(io.BytesIO(content), {"added": iter(cells)}, output)
    return output.getvalue(), cells


def in_arrow(content):
    table = pq.ParquetFile(io.BytesIO(content), coerce_int96_timestamp_unit="ms").read()
    return [(field, column.to_string(window=10_000)) for field, column in zip(table.schema, table.columns, strict=True)]


def as_texts(path):
    return duckdb.execute("select columns(*)::varchar from read_parquet(?)", [str(path)]).fetchall()


@pytest.fixture
def add_outputs(zoo, cli, tmp_path):
    def run(*flags):
        files = "-i", tmp_path / "in.parquet", "-o", tmp_path / "out.parquet"
        return cli("run", zoo.bundle("t5-v1.1"), *files, "--output-field", "de", "--max-new-tokens", 2, *flags)

    return run


def test_parquets_public_test_files_come_through_whole(tmp_path):
    read_by_duckdb = 0
    for name, content in PUBLIC.items():
        written, cells = with_column(content)
        assert in_arrow(written)[:-1] == in_arrow(content), name
        assert pq.ParquetFile(io.BytesIO(written)).read(["added"])["added"].to_pylist() == cells, name
        before, after = (pq.read_metadata(io.BytesIO(each)) for each in (content, written))
        assert list(after.schema)[:-1] == list(before.schema) and after.created_by == before.created_by, name
        (tmp_path / "in").write_bytes(content)
        (tmp_path / "out").write_bytes(written)
        try:
            expected = as_texts(tmp_path / "in")
        except duckdb.Error:
            continue
        assert as_texts(tmp_path / "out") == [(*row, cell) for row, cell in zip(expected, cells, strict=True)], name
        read_by_duckdb += 1
    assert read_by_duckdb > 40


@pytest.mark.parametrize("key", [SPARKS_KEY, b"parquet.avro.schema"])
def test_a_writers_own_copy_of_the_schema_names_the_new_column(key):
    files = [content for content in PUBLIC.values() if key in (pq.read_metadata(io.BytesIO(content)).metadata or {})]
    assert files
    for content in files:
        written, _ = with_column(content)
        before, after = (json.loads(pq.read_metadata(io.BytesIO(each)).metadata[key]) for each in (content, written))
        assert after["fields"].pop()["name"] == "added" and after == before


def typed(kind, values):
    return st.just((kind, st.none() | values))


def nested(inner):
    return st.one_of(
        inner.flatmap(lambda each: typed(pa.large_list(each[0]), st.lists(each[1], max_size=2))),
        inner.flatmap(lambda each: typed(pa.struct({"x": each[0]}), st.fixed_dictionaries({"x": each[1]}))),
        inner.flatmap(lambda each: typed(pa.map_(pa.string(), each[0]), st.fixed_dictionaries({"k": each[1]}))),
    )


COLUMNS = st.recursive(
    st.one_of(
        typed(pa.bool_(), st.booleans()),
        typed(pa.uint64(), st.integers(0, 2**64 - 1)),
        typed(pa.int8(), st.integers(-128, 127)),
        typed(pa.float32(), st.floats(width=32)),
        typed(pa.decimal256(50, 3), st.decimals(-(10**20), 10**20, places=3)),
        typed(pa.timestamp("us"), st.datetimes()),
        typed(pa.timestamp("ms", "Asia/Tokyo"), st.integers(0, 10**13)),
        typed(pa.date32(), st.dates()),
        typed(pa.time64("ns"), st.integers(0, 10**13)),
        typed(pa.duration("s"), st.integers(0, 10**9)),
        typed(pa.binary(2), st.binary(min_size=2, max_size=2)),
        typed(pa.large_string(), st.text(max_size=3)),
        typed(pa.null(), st.none()),
    ),
    nested,
    max_leaves=3,
)
SETTINGS = st.fixed_dictionaries(
    {
        "use_deprecated_int96_timestamps": st.booleans(),
        "store_schema": st.booleans(),
        "write_page_index": st.booleans(),
        "data_page_version": st.sampled_from(["1.0", "2.0"]),
        "compression": st.sampled_from(["none", "zstd"]),
        "row_group_size": st.integers(1, 9),
    }
)


@settings(max_examples=100)
@given(st.lists(COLUMNS, min_size=1, max_size=3), st.integers(0, 7), SETTINGS, st.data())
def test_columns_of_any_type_read_back_the_same(columns, rows, written_with, data):
    arrays = [pa.array(data.draw(st.lists(values, min_size=rows, max_size=rows)), kind) for kind, values in columns]
    file = io.BytesIO()
    pq.write_table(pa.table(arrays, names=list("abc")[: len(arrays)]), file, **written_with)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parquet_columns, "_PAGE_ROWS", 2)
        written, cells = with_column(file.getvalue())
    assert in_arrow(written)[:-1] == in_arrow(file.getvalue())
    assert pq.read_table(io.BytesIO(written), columns=["added"])["added"].to_pylist() == cells


def test_sparks_dates_keep_their_type_and_their_years(add_outputs, tmp_path):
    dates = [datetime.datetime(9999, 12, 31), datetime.datetime(1600, 1, 1)]
    table = pa.table({"text": ["the rain"] * 2, "valid_to": dates})
    pq.write_table(table, tmp_path / "in.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert add_outputs().status == 0
    written = pq.ParquetFile(tmp_path / "out.parquet", coerce_int96_timestamp_unit="us")
    assert written.schema.column(1).physical_type == "INT96" and written.read()["valid_to"].to_pylist() == dates


def test_duckdbs_own_types_and_pandas_index_are_kept(add_outputs, tmp_path):
    source, output = tmp_path / "in.parquet", tmp_path / "out.parquet"
    columns = (
        "'the rain' as text, uuid() as id, interval 14 months as span, '[1]'::json as list, timetz '01:00:00+02' as at"
    )
    duckdb.sql(f"select {columns}").write_parquet(str(source))
    assert add_outputs().status == 0
    assert duckdb.read_parquet(str(output)).types[:-1] == duckdb.read_parquet(str(source)).types
    assert [row[:-1] for row in as_texts(output)] == as_texts(source)

    frame = pandas.DataFrame(
        {"text": ["a", "b"], "size": pandas.Categorical(["s", "l"], ["s", "m", "l"], ordered=True)}
    )
    frame = frame.set_index(pandas.period_range("2026-01", periods=2, freq="M", name="month"))
    frame.to_parquet(source)
    assert add_outputs().status == 0
    pandas.testing.assert_frame_equal(pandas.read_parquet(output).drop(columns="de"), pandas.read_parquet(source))


def test_a_column_that_would_make_the_file_unreadable_is_refused(add_outputs, tmp_path):
    from_avro = next(each for each in PUBLIC.values() if b"parquet.avro.schema" in each)
    parquet_columns.check_can_add(["de_1"], parquet_columns.read_footer(io.BytesIO(from_avro)), "in")
    for content, cause in ((ENCRYPTED, "encrypted"), (from_avro, "Avro")):
        with pytest.raises(InputError, match=cause):
            parquet_columns.check_can_add(["de-DE"], parquet_columns.read_footer(io.BytesIO(content)), "in")
    (tmp_path / "in.parquet").write_bytes(as_parquet([{"text": "a", "DE": "b"}]))
    assert "already has a field 'de'" in add_outputs().err


@pytest.mark.parametrize("names", [[0, 1], pandas.MultiIndex.from_tuples([("a", "b"), ("a", "c")])])
def test_pandas_reads_a_table_whose_names_were_not_text(names):
    written, cells = with_column(pandas.DataFrame([["the rain", 1]], columns=names).to_parquet())
    assert pandas.read_parquet(io.BytesIO(written)).to_numpy().tolist() == [["the rain", 1, *cells]]


def test_the_name_that_fastparquet_stored_for_the_columns_is_kept():
    table = pa.Table.from_pandas(pandas.DataFrame({"text": ["a"]}).rename_axis(columns="fields"))
    described = table.schema.pandas_metadata
    described["column_indexes"][0] |= {"pandas_type": "mixed-integer", "numpy_type": "object"}
    file = io.BytesIO()
    pq.write_table(table.replace_schema_metadata({"pandas": json.dumps(described)}), file)
    written, _ = with_column(file.getvalue())
    assert pandas.read_parquet(io.BytesIO(written)).columns.name == "fields"


def test_metadata_over_thrifts_default_limit_is_kept():
    file = io.BytesIO()
    pq.write_table(pa.table({"text": ["a"]}, metadata={"large": "x" * 13_000_000}), file)
    written, _ = with_column(file.getvalue())
    assert len(pq.read_schema(io.BytesIO(written)).metadata[b"large"]) == 13_000_000


def test_a_cell_that_is_not_utf8_spoils_only_its_row(add_outputs, tmp_path):
    cells = [b"the rain", b"caf\xe9", b"the sun"]
    pq.write_table(pa.table({"text": pa.array(cells).view(pa.string())}), tmp_path / "in.parquet")
    assert "row 2: a cell is not UTF-8" in add_outputs().err
    assert add_outputs("--resume", "--on-error", "skip").status == 0
    written = pq.read_table(tmp_path / "out.parquet")
    assert written["text"].cast(pa.binary()).to_pylist() == cells
    assert written["de"].is_valid().to_pylist() == [True, False, True]


def test_outputs_are_never_joined_to_an_input_that_has_changed(tmp_path):
    source = tmp_path / "in.parquet"
    source.write_bytes(as_parquet([{"text": "first"}]))
    with open_records(str(source), "auto", Fields(output="de")) as table:
        convert = table.writer(guard_formulas=True).convert
        source.write_bytes(as_parquet([{"text": f"row {number}"} for number in range(500)]))
        with pytest.raises(InputError, match="changed while the job ran"):
            convert(tmp_path / "rows", io.BytesIO())
