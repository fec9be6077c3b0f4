"""Files of lengths, as people and spreadsheets save them."""

import pytest

from stepgraph.tools.bench.lengths import read_lengths

LENGTHS = [512, 4096, 77]
FILES = {
    "a line each": "512\n4096\n77\n",
    "one line": "512, 4096, 77",
    "any header": "how long\n512\n4096\n77",
    "blank rows and CRLF": "\r\n512\r\n\r\n4096\r\n 77 \r\n\r\n",
    "CR": "512\r4096\r77\r",
    "comments": "# from Monday\n512\n4096\n77\n",
    "columns": "id,seq_len,user\n1,512,ann\n2,4096,bob\n3,77,cy\n",
    "semicolons": "id;Length\n1;512,0\n;\n2;4096,0\n3;77,0\n",
    "tabs and quotes": '"id"\t"tokens"\n"1"\t"512"\n"2"\t"4096"\n"3"\t"77"\n',
    "a report": "sep=;\nMonday's requests\n\nid;length\n1;512\n2;4 096\n3;77\nTotal;4685\n",
    "JSON list": "[512, 4096.0, 77]",
    "JSON object": '{"model": "x", "lengths": [512, 4096, 77]}',
    "JSON records": '{"rows": [{"id": 1, "length": 512}, {"length": 4096}, {"length": 77}]}',
    "JSON lines": '{"length": 512}\n{"length": 4096}\n\n{"length": 77}\n',
}


def read(tmp_path, text, column=None, encoding="utf-8"):
    (tmp_path / "file").write_bytes(text.encode(encoding))
    return read_lengths(tmp_path / "file", column)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", FILES)
def test_it_reads_as_the_clean_file(tmp_path, name, encoding):
    assert read(tmp_path, FILES[name], encoding=encoding) == LENGTHS


def test_a_column_of_long_prompts(tmp_path):
    rows = "".join(f'"{"word, " * 30_000}\n1,2",{each}\n' for each in LENGTHS)
    assert read(tmp_path, "prompt,length\n" + rows) == LENGTHS


def test_a_column_by_name_or_number(tmp_path):
    rows = "1,512\n2,4096\n3,77\n"
    assert read(tmp_path, "prompt,Reply Size\n" + rows, "reply_size") == LENGTHS
    assert read(tmp_path, rows, "2") == LENGTHS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("512\n\n-3\n", "line 3: '-3' is not a length"),
        ("512\n1.5\n", "line 2: '1.5' is not a length"),
        ("NaN\n512\n", "line 1: 'NaN' is not a length"),
        ("512\n99999999999\n", "line 2: '99999999999' is not a length"),
        ("id,length\n1,512\n2,\n", "line 3: '' is not a length"),
        ("length\n512\n4.096\n", "line 3: '4.096' may have decimals or thousands"),
        ("4,096\n", "line 1: 4,096 may be one number or two"),
        ("1,512\n2,77\n", "line 1: 2 fields"),
        ("prompt,reply\n1,2\n", "line 1: which of 'prompt', 'reply'"),
        ("[512,\n77,]", "line 2: not valid JSON"),
        ("[512, true]", "item 2: True is not a length"),
        ('length,note\n5,a\n6,"b\n7,c\n', "a quote after line 2 is never closed"),
        ("length\n", "no length above 0"),
        ("", "no length above 0"),
        ("PK\3\4\0\0", "is not text"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)
