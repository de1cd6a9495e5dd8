import numpy as np
import pytest

from acktr.errors import InputError
from acktr.storage.tables import header_value, read_table

HEADER = '#{"t_start": 100.0, "env_id": "Game-v0"}\n'
BODY = "r,l,t\n-1.5,10,0.25\n1200.25,2000,1.5\n3,30,2.75\n"
SEMICOLONS = BODY.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def reading(text, required=("r", "l", "t"), optional=()):
        (tmp_path / "log.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_table(tmp_path / "log.csv", required, optional)

    return reading


@pytest.mark.parametrize(
    "text",
    [
        HEADER + BODY,
        HEADER + BODY + "4,4",
        HEADER + BODY + "4,4,",
        HEADER + BODY + "-",
        HEADER + BODY + "\0" * 200_000,
        HEADER + BODY + "4,4" + "\0" * 50,
        HEADER + BODY.rstrip(),
        "\ufeff" + (HEADER + BODY).replace("\n", "\r\n"),
        (HEADER + BODY).replace("\n", "\r"),
        '"#{""t_start"": 100.0"," ""env_id"": ""Game-v0""}",\n' + BODY + ",,\n",
        'My "best run\n\n' + HEADER + BODY.replace("\n3", "\n\n , ,\nR,L,T\n3"),
        HEADER + BODY.replace("\n", ",,,\n"),
        HEADER + BODY.replace(",", " , ").replace("-", "−"),
        HEADER + SEMICOLONS,
        HEADER + SEMICOLONS.replace("-1,5", "-1.5").replace("1200,25", "1.20025e3"),
        HEADER + SEMICOLONS.replace("1200", "1.200").replace("2000", "2.000"),
        HEADER + SEMICOLONS.replace("1200", "1\u00a0200"),
        HEADER + BODY.replace("1200.25", '"1,200.25"').replace("2000", '"2,000"'),
        '# {"t_start": 100.0, "env_id": "Game-v0"} \n'
        "R\tL\tT\tlives\n-1.5\t10\t0.25\tx\n1200.25\t2000\t1.5\ty\n3\t30\t2.75\tz\n",
    ],
    ids=lambda text: repr(text[41:90]),
)
def test_a_log_however_it_was_saved(text, read):
    preamble, rows = read(text)
    assert header_value(preamble, "env_id") == "Game-v0"
    assert rows.to_numpy().tolist() == [[-1.5, 10, 0.25], [1200.25, 2000, 1.5], [3, 30, 2.75]]


def test_a_decimal_comma_that_first_shows_far_down(read):
    assert read("r;l;t\n" + "1;2;3\n" * 20_000 + "1,5;2;3\n").rows["r"].iloc[-2:].tolist() == [1, 1.5]


def test_headers_with_spaces_truth_values_and_empty_cells(read):
    text = "Steps,Episode Return,is success\n1,,TRUE\n2,5,False\n"
    rows = read(text, ["steps"], ["episode_return", "is_success"]).rows
    np.testing.assert_array_equal(rows, [[1, np.nan, 1], [2, 5, 0]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("title\nr,l,t\n1,2,3\n\noops,2,4\n", "line 5, has no number for 'r'"),
        ("r;l;t\n1,200;2;3\n", "line 2"),
        ("r;l;t\n1,5;2;3\n2.5;2;4\n", "line 2"),
        ("r;l;t\n1.5;1.200;2,5\n", "no number for 'l'"),
        ("r,l,t\n1,5,2,3\n", "line 2, has more cells"),
        ("r,l,t\n" + "1,2,3\n" * 20_000 + "1,2,3,4,5,6\n", "line 20001"),
        ("r,l,t,x\n1,2,3,many\n", "no number for 'x'"),
        ("r,l,t\n1,2,3\n4\0\0,5,6\n", "line 3, holds NUL"),
        ("r,r,l,t\n1,1,2,3\n", "2 columns named 'r'"),
        ("a,b\n", "no header"),
        ("", "no header"),
        (BODY.encode("utf-16"), "not UTF-8"),
    ],
    ids=lambda text: repr(text[:30]),
)
def test_what_cannot_be_read_is_named(text, message, read):
    with pytest.raises(InputError, match=message):
        read(text, optional=["x"])
