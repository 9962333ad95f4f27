"""Records in every format come back with the output added, and nothing else changed. pandas and Arrow read them."""

import csv
import datetime
import decimal
import io
import json
import re
from contextlib import suppress

import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import tiny
from support.tables import WRITE, as_csv, as_parquet

from specdec.runtime import InputError
from specdec.runtime.records import decoding, files, json_files, lines
from specdec.runtime.records.delimited import DelimitedFile
from specdec.runtime.records.record import Fields

SHORT = ("--max-new-tokens", 8, "--no-repeat-ngram-size", 1, "-q")
TEXTS = ['A warm coat, "blue"', "two\nlines; é", "", "the 東 end"]
ROWS = [{"id": f"00{number}", "text": text, "price": "1.10"} for number, text in enumerate(TEXTS)]
TOO_LONG = "a " * 400


def read(path):
    kind = path.name.split(".")[1]
    if kind == "parquet":
        return pq.read_table(path).to_pylist()
    if kind in ("csv", "tsv"):
        return pandas.read_csv(path, sep="," if kind == "csv" else "\t", dtype=str, na_filter=False).to_dict("records")
    return pandas.read_json(path, lines=kind == "jsonl", dtype=False).fillna("").to_dict("records")


@pytest.fixture
def outputs(zoo):
    return [
        each.text for each in zoo.decoder("t5-v1.1").generate_batch(TEXTS, max_new_tokens=8, no_repeat_ngram_size=1)
    ]


@pytest.fixture
def run(zoo, cli, tmp_path):
    """Decode `content` as in.SUFFIX. With --output-field, the output is the file `done.path`."""

    def run_(suffix, content, *flags):
        (tmp_path / f"in.{suffix}").write_bytes(content.encode() if isinstance(content, str) else content)
        output = ("-o", tmp_path / f"out.{suffix}") if "--output-field" in flags else ()
        done = cli("run", zoo.bundle("t5-v1.1"), "-i", tmp_path / f"in.{suffix}", *SHORT, *output, *flags)
        done.path = tmp_path / f"out.{suffix}"
        return done

    return run_


@pytest.mark.parametrize("suffix", WRITE)
def test_each_format_gives_lines_or_its_own_records(run, outputs, suffix, tmp_path):
    assert run(suffix, WRITE[suffix](ROWS)).out.split("\n") == [*outputs, ""]
    done = run(suffix, WRITE[suffix](ROWS), "--output-field", "de", "--no-formula-guard")
    assert read(done.path) == [row | {"de": output} for row, output in zip(ROWS, outputs, strict=True)]
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"in.{suffix}", f"out.{suffix}"]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "json", "csv.gz", "json.gz"])
def test_a_pipe_needs_no_format(zoo, cli, outputs, suffix):
    assert cli("run", zoo.bundle("t5-v1.1"), *SHORT, stdin=WRITE[suffix](ROWS)).out.split("\n") == [*outputs, ""]


@pytest.mark.parametrize("suffix", WRITE)
def test_without_a_text_field_the_fields_are_listed(run, outputs, suffix):
    content = WRITE[suffix]([{"kind": "text", "Long Name": text} for text in TEXTS])
    done = run(suffix, content)
    assert (done.status, done.out) == (1, "") and "'kind', 'Long Name'" in done.err and "--field" in done.err
    assert run(suffix, content, "--field", "long_name").out.split("\n") == [*outputs, ""]
    done = run(suffix, content, "--field", "long name", "--output-field", "kind")
    assert "already has a field 'kind'" in done.err and not done.path.exists()


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_nested_field_is_reached_with_a_dot(run, outputs, suffix):
    rows = [{"translation": {"en": text, "de": "x"}} for text in TEXTS]
    assert "'translation.en', 'translation.de'" in run(suffix, WRITE[suffix](rows)).err
    done = run(suffix, WRITE[suffix](rows), "--field", "translation.en", "--output-field", "out")
    assert read(done.path) == [row | {"out": output} for row, output in zip(rows, outputs, strict=True)]


@pytest.mark.parametrize(
    ("suffix", "content", "expected"),
    [
        (
            "csv",
            '\ufeff"id";Text;n\r\n"007";"";1,50\r\n\r\n8;\r\n',
            '\ufeff"id";Text;n;out\r\n"007";"";1,50;\r\n8;;;\r\n',
        ),
        ("csv", 'text\n""\n', 'text,out\n"",\n'),
        ("csv", "id,text\n", "id,text,out\n"),
        ("csv", 'id, text, phone\n"1", , +44 20, ,""\n', 'id, text, phone,out\n"1", , +44 20,\n'),
        (
            "jsonl",
            '{"n":1.10,"big":1e999,"s":"\\ud83d","text":""}\n\n',
            '{"n":1.10,"big":1e999,"s":"\\ud83d","text":"", "out": ""}\n\n',
        ),
        (
            "json",
            '[\n {"n": NaN, "n": 1E5,\n  "text": ""\n }\n]',
            '[\n {"n": NaN, "n": 1E5,\n  "text": "", "out": ""\n }\n]\n',
        ),
        ("json", " [ ] ", "[\n]\n"),
    ],
)
def test_the_other_values_keep_their_very_spelling(run, suffix, content, expected):
    assert run(suffix, content, "--output-field", "out").path.read_bytes() == expected.encode()


def test_parquet_keeps_its_types_and_metadata(run, outputs):
    columns = {
        "text": pa.array([*TEXTS, None]).dictionary_encode(),
        "when": pa.array([datetime.datetime(2020, 1, 1)] * 5, pa.timestamp("ns", "Asia/Tokyo")),
        "price": pa.array([decimal.Decimal("1.10")] * 5),
        "count": pa.array([1, None, 2**62, 4, 5]),
        "tags": pa.array([["a"], [], None, ["b", "c"], []]),
    }
    content = io.BytesIO()
    pq.write_table(pa.table(columns, metadata={"made": "here"}), content, row_group_size=2)
    before = pq.read_table(content)
    after = pq.read_table(run("parquet", content.getvalue(), "--output-field", "de").path)
    assert after.drop_columns("de").schema.equals(before.schema, check_metadata=True)
    assert after.drop_columns("de").to_pylist() == before.to_pylist() and after["de"].to_pylist() == [*outputs, ""]
    assert "holds int64, and not text" in run("parquet", content.getvalue(), "--field", "count").err


CLEAN = as_csv(ROWS)


@pytest.mark.parametrize(
    "saved",
    [
        as_csv(ROWS, delimiter=";", lineterminator="\r\n").encode("utf-8-sig"),
        as_csv(ROWS, delimiter="\t", lineterminator="\r\n").encode("utf-16"),
        as_csv(ROWS, delimiter="|", quoting=csv.QUOTE_ALL),
        as_csv(ROWS, lineterminator="\r", quoting=csv.QUOTE_ALL),
        "sep=;\n" + as_csv(ROWS, delimiter=";"),
        "Winter, all shops;;\n;;\n" + as_csv(ROWS, delimiter=";"),
        "Products,,May\nExported:,today\n\n" + CLEAN,
        CLEAN.replace("\n001", "\n,,\n\n001") + ",,\n\n",
        CLEAN.replace("id,text,", "ID, TEXT ,"),
        CLEAN.replace("1.10\n", "1.10,,\n").removesuffix("\n"),
        CLEAN.replace(",1.10", ""),
        'id, text\n0, "A warm coat, ""blue"""\n1, "two\nlines; é"\n2,\n3, the 東 end\n',
        'text\nA warm coat, "blue"\n"two\nlines; é"\n""\nthe 東 end\n',
        pandas.DataFrame({"text": TEXTS}).to_csv(),
    ],
    ids=range(14),
)
def test_a_table_as_a_spreadsheet_saves_it_gives_the_clean_ones_result(run, outputs, saved):
    assert run("csv", saved).out.split("\n") == [*outputs, ""]


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        ("csv", "id,text\n1,a coat, warm\n", "line 2: the row has 3 cells, and the header 2"),
        ("csv", "id,text\n1,a\ncoat\n", "line 3: the row ends after 1 of 2 cells"),
        ("csv", 'id,text\n1,"a coat\n2,a hat\n', "line 2: a quoted cell is not closed"),
        ("tsv", 'id\ttext\n1\t"Hi," he said\n', "--format tsv-unquoted"),
        ("csv", "id,text\n1,café\n".encode("cp1252"), "line 2: this is not UTF-8"),
        ("csv", "text,text\na,b\n", "2 columns named 'text'"),
        ("csv", "18,A warm winter coat,120\n", "If it has no header, add one"),
        ("csv", "\n", "has no header"),
        ("csv", "text\nHello.\nChoose image,text,video\nThanks, a,b\n", "could be its header, and so could line 3"),
        ("csv", "Exported:,today\nid,text\n1,a\n", "remove the lines above the header"),
        ("csv", b"PK\x03\x04", "office document"),
        ("csv.gz", WRITE["csv.gz"](ROWS)[:-9], "damaged or cut short"),
        ("csv.gz", b"\x1f\x8b\x00" * 9, "damaged or cut short"),
        ("parquet", as_parquet(ROWS)[:-20], "Cannot read .* as Parquet"),
        ("json", json.dumps(ROWS)[:-1], "record 5: .* cut short"),
        ("json", '[{"text": "a"},]', "record 2: this is not valid JSON"),
        ("json", '[{"text": "a"}]\n[{"text": "b"}]', "goes on after its JSON array"),
        ("json", json.dumps({"data": ROWS}, indent=1), "JSON over several lines"),
    ],
    ids=range(18),
)
def test_a_file_that_cannot_be_read_names_the_cause(run, suffix, content, message):
    done = run(suffix, content)
    assert done.status == 1 and re.search(message, done.err.splitlines()[-1])


@pytest.mark.parametrize("first", ["Allowed uploads: image,text", "Text, images and sound", "text"])
def test_prose_that_mentions_text_is_no_table(run, first):
    assert (
        run("txt", f"{first}\nHello, my friend.\n").out
        == run("txt", f"{first}\nHello, my friend.\n", "--format", "text").out
    )


def test_a_lone_column_is_written_back_with_commas(run, outputs):
    done = run("csv", f"text\n{TEXTS[0]}\n", "--output-field", "de", "--no-formula-guard")
    assert read(done.path) == [{"text": TEXTS[0], "de": outputs[0]}]


def test_a_null_is_an_empty_cell(run):
    assert run("jsonl", '{"text": null}\n').out == "\n"


def test_an_output_that_is_made_at_the_end_keeps_its_link_and_its_mode(run, tmp_path):
    (tmp_path / "private").touch(0o600)
    (tmp_path / "out.parquet").symlink_to("private")
    done = run("parquet", as_parquet(ROWS), "--output-field", "de")
    assert done.path.is_symlink() and len(read(done.path)) == len(ROWS) and done.path.stat().st_mode & 0o077 == 0


def test_quotes_may_mean_nothing(zoo, run):
    done = run(
        "tsv",
        'id\ttext\n1\t"Hi," he said\n2\t"Open\n',
        "--format",
        "tsv-unquoted",
        "--output-field",
        "de",
        "--target-prefix",
        '"',
    )
    options = {"max_new_tokens": 8, "no_repeat_ngram_size": 1, "target_prefix": '"'}
    first, second = zoo.decoder("t5-v1.1").generate_batch(['"Hi," he said', '"Open'], **options)
    assert done.path.read_text() == f'id\ttext\tde\n1\t"Hi," he said\t{first.text}\n2\t"Open\t{second.text}\n'


@given(
    st.lists(st.dictionaries(st.sampled_from(["text", "]", "n"]), st.text('a"]},\\\n ', max_size=9)), max_size=5),
    st.sampled_from([None, 1]),
    st.integers(1, 9),
)
def test_an_array_reads_the_same_wherever_its_pieces_end(rows, indent, size):
    text = json.dumps(rows, indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "CHUNK", 1)
        values = json_files._array_values(iter([text[at : at + size] for at in range(0, len(text), size)]), "in")
        assert [value for value, _ in values] == rows


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json.gz"])
def test_a_file_is_read_as_it_is_needed(tmp_path, monkeypatch, suffix):
    (tmp_path / f"in.{suffix}").write_bytes(WRITE[suffix](ROWS * 5000))
    sizes, chunks = [], lines._chunks
    monkeypatch.setattr(lines, "_chunks", lambda *given: (sizes.append(len(each)) or each for each in chunks(*given)))
    with files.open_records(str(tmp_path / f"in.{suffix}"), "auto", Fields()) as records:
        assert next(iter(records)).text == TEXTS[0] and sum(sizes) <= 2 * lines.CHUNK


@pytest.mark.parametrize("start", ["=", "+a", "-a", "@"])
def test_an_output_never_becomes_a_formula(run, zoo, cli, tmp_path, start):
    flags = f"--target-prefix={start}", "--output-field"
    (plain,) = read(run("jsonl", '{"text": "=A1"}', *flags, "de").path)
    done = run("csv", "text,sum\n=A1,=B1\n", *flags, "de")
    assert read(done.path) == [{"text": "=A1", "sum": "=B1", "de": "'" + plain["de"]}] and plain["de"].startswith(start)
    assert "--no-formula-guard" in done.err
    for name, delimiter in (("lines.csv", ","), ("lines.tsv", "\t")):
        cli("run", zoo.bundle("t5-v1.1"), "=A1", *SHORT, flags[0], "-o", tmp_path / name)
        assert list(csv.reader((tmp_path / name).read_text().splitlines(), delimiter=delimiter)) == [
            ["'" + plain["de"]]
        ]


def test_json_in_a_table_is_one_cell(zoo, cli, tmp_path):
    for name, delimiter in (("lines.csv", ","), ("lines.tsv", "\t")):
        cli("run", zoo.bundle("t5-v1.1"), "a", *SHORT, "--target-prefix=a,=b", "--json", "-o", tmp_path / name)
        ((cell,),) = csv.reader((tmp_path / name).read_text().splitlines(), delimiter=delimiter)
        assert json.loads(cell)["text"].startswith("a,")


@settings(max_examples=300)
@given(st.sampled_from(["id,text", "id, text", "text", "id;text"]), st.text('a=," ;\n', min_size=1, max_size=9))
@example("id, text", 'a, "a\na", =a')
def test_no_row_gains_a_formula_when_it_is_written_back(header, row):
    def formulas(text, delimiter):
        rows = csv.reader(io.StringIO(text.rstrip("\n"), newline=""), delimiter=delimiter)
        return {cell for cells in rows for cell in cells if re.match("=.*a", cell)}

    characters = lines.Characters(iter([f"{header}\n", f"{row}\n"]), is_utf8=True, start="")
    with suppress(InputError):  # the row could be the header too
        table = DelimitedFile(characters, "in", Fields(output="de", error="de_error"), "csv")
        writer, read_with = table.writer(guard_formulas=True), table._header.dialect["delimiter"]
        written = "".join(writer.row(0, record, "", record.problem) for record in table)
        # After a stray quote, readers disagree on where a row ends. So a formula on any line was already there.
        old = [formulas(each, read_with) for each in (row, *row.splitlines())]
        assert formulas(written, table._delimiter) <= set().union(*old)
        assert [written.count(each) >= row.count(each) for each in "a="] == [True, True]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_large_rows_are_read_ahead_only_up_to_a_size(zoo, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(decoding, "_MAX_PENDING_BYTES", 50_000)
    rows = [{"text": f"row {number}", "reference": "x" * 10_000} for number in range(30)]
    (tmp_path / f"in.{suffix}").write_bytes(WRITE[suffix](rows))
    decoder, taken = zoo.decoder("t5-v1.1"), []
    expected = decoder.generate_batch([row["text"] for row in rows], max_new_tokens=3)
    with files.open_records(str(tmp_path / f"in.{suffix}"), "auto", Fields(reads_reference=True)) as records:
        outcomes = decoding.decode_records(
            decoder, (taken.append(each) or each for each in records), {"max_new_tokens": 3}
        )
        found = [(result.token_ids, len(taken) - number <= 5) for number, (_, result) in enumerate(outcomes)]
    assert found == [(result.token_ids, True) for result in expected]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_a_row_may_carry_its_own_options(zoo, run, suffix):
    cells = [("x y", 3.0, None), (None, None, True), ("12", 5.0, False)]
    rows = [
        {"text": "the rain", "Start": start, "max_new_tokens": most, "logged": logged} for start, most, logged in cells
    ]
    flags = (
        "--option-field",
        "target_prefix=start",
        "--option-field",
        "max_new_tokens",
        "--option-field",
        "skip_special_tokens=logged",
    )
    own = [
        {"target_prefix": "x y", "max_new_tokens": 3},
        {},
        {"target_prefix": "12", "max_new_tokens": 5, "skip_special_tokens": False},
    ]
    sources = [{"text": "the rain", **each} for each in own]
    expected = zoo.decoder("t5-v1.1").generate_batch(sources, max_new_tokens=8, no_repeat_ngram_size=1)
    assert run(suffix, WRITE[suffix](rows), *flags).out.splitlines() == [result.text for result in expected]
    assert run(suffix, WRITE[suffix](rows)).out.splitlines() == [expected[1].text] * 3
    assert "'lang'" in run(suffix, WRITE[suffix](rows), "--option-field", "prefix=lang").err


def test_each_row_may_have_its_own_languages_and_a_blank_one_needs_none(zoo, cli):
    table = b"id,text,to\n1,the rain,deu_Latn\n2,,\n3,the rain,fra_Latn\n"
    done = cli(
        "run",
        zoo.bundle("nllb"),
        "--json",
        "--source-lang",
        "eng_Latn",
        "--option-field",
        "target_lang=to",
        *SHORT,
        stdin=table,
    )
    codes = tiny.make_tokenizer("nllb").convert_tokens_to_ids(["deu_Latn", "fra_Latn"])
    assert [json.loads(line)["token_ids"][:1] for line in done.out.splitlines()] == [codes[:1], [], codes[1:]]


@pytest.mark.parametrize("suffix", WRITE)
def test_a_bad_row_stops_the_job_or_is_marked(run, outputs, suffix):
    rows = [
        {"text": text, "beta": beta} for text, beta in [(TEXTS[0], "1"), (TOO_LONG, "1"), ("a", "x"), (TEXTS[3], "1")]
    ]
    flags = "--output-field", "de", "--option-field", "beta", "--no-formula-guard"
    done = run(suffix, WRITE[suffix](rows), *flags)
    later = [row | {"de": None} for row in rows[1:]] if suffix == "parquet" else []  # its pages are copied whole
    assert done.status == 1 and read(done.path) == [rows[0] | {"de": outputs[0]}, *later]
    done = run(suffix, WRITE[suffix](rows), *flags, "--on-error", "skip")
    found = read(done.path)
    assert done.status == 0 and "Rows that were skipped: 2 of 4" in done.err
    assert [(row["text"], row["de"] or "") for row in found] == list(
        zip([row["text"] for row in rows], [outputs[0], "", "", outputs[3]], strict=True)
    )
    errors = [row["de_error"] or "" for row in found]
    assert errors[0] == errors[3] == "" and "limit of 350" in errors[1] and "beta='x'" in errors[2]


def test_a_row_that_does_not_parse_is_skipped_and_kept(run, outputs):
    good, skip = json.dumps({"text": TEXTS[3]}), ("--on-error", "skip")
    content = f'{{"text": "cut\n[1]\n{{}}\n{good}\n'
    assert run("jsonl", content, "--format", "jsonl", *skip).out.split("\n") == ["", "", "", outputs[3], ""]
    assert ["error" in json.loads(line) for line in run("jsonl", content, "--json", *skip).out.splitlines()] == [
        True,
        True,
        True,
        False,
    ]
    found = read(run("jsonl", content, "--output-field", "de", *skip).path)
    assert [(row["de_input"], row["de"]) for row in found] == [
        ('{"text": "cut', ""),
        ("[1]", ""),
        ("", ""),
        ("", outputs[3]),
    ]

    table = f'id,text\n1,a,b\n2,"Hi" she said\n3\n4,caf\udce9\n5,{TEXTS[3]}\n'.encode(errors="surrogateescape")
    _, *rows = csv.reader(
        run("csv", table, "--output-field", "de", "--no-formula-guard", *skip).path.read_text().splitlines()
    )
    assert [(row[0], row[2], bool(row[3])) for row in rows] == [
        *((id_, "", True) for id_ in "1234"),
        ("5", outputs[3], False),
    ]
    assert [row[1] for row in rows[:4]] == ["a", '"Hi" she said', "", "caf\ufffd"] and rows[0][4:] == ["b"]
    assert "Every row failed" in run("jsonl", '{"body": "a"}\n', *skip).err


def test_other_commands_read_tables_too(zoo, cli, tmp_path):
    (tmp_path / "in.csv").write_text("id;Body\n1;the rain\n2;a coat\n")
    flags = "-i", tmp_path / "in.csv", "--field", "body", "--max-new-tokens", 5
    assert "2 of 2 identical" in cli("verify", zoo.bundle("t5"), "--against", zoo.folder("t5"), *flags).out
    assert json.loads(cli("bench", zoo.bundle("t5"), "--json", *flags).out)["texts"] == 2
    assert "has 2 distinct texts" in cli("train", zoo.folder("t5"), *flags[:4], "-o", tmp_path / "model.pt").err


@pytest.mark.parametrize(
    ("suffix", "flags", "message"),
    [
        ("csv", "--output-field de -o out.parquet", "writes the input's format, csv"),
        ("csv", "--output-field de -o out.tsv", "writes the input's format, csv"),
        ("json", "--output-field de -o out.jsonl", "writes the input's format, json"),
        ("parquet", "--output-field de", "Name one with -o"),
        ("parquet", "-o out.parquet", "--output-field NAME"),
        ("csv", "--option-field beam_size", "Use num_beams"),
        ("csv", "--resume", "Name them with -i and -o"),
    ],
)
def test_a_command_that_would_mislead_is_refused(zoo, cli, tmp_path, monkeypatch, suffix, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / f"in.{suffix}").write_bytes(WRITE[suffix](ROWS))
    done = cli("run", zoo.bundle("t5"), "-i", f"in.{suffix}", *flags.split())
    assert done.status == 2 and message in done.err and len(list(tmp_path.iterdir())) == 1
