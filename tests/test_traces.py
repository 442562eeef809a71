import json

import pytest

from lpp.cluster.workloads import replayed
from lpp.data.traces import TraceRow, read_trace
from lpp.errors import UserError
from lpp.scheduling.blocks import common

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = HEADER + "2024-03-01 23:59:59.2500000,300,40\n2024-03-02 00:00:01.0000000,20,0\n"


def mooncake(timestamp=0, input_length=600, output_length=7, hash_ids=(0, 1)):
    return json.dumps(locals()) + "\n"


def read(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    return read_trace(tmp_path / name)


def test_mooncake_is_sorted_and_its_equal_hashes_are_equal_tokens(tmp_path):
    rows = read(tmp_path, "t.jsonl", mooncake(4000, 1100, 9, (0, 2, 3)) + "\n" + mooncake(1000))
    assert rows == [TraceRow(1.0, 600, 7, (0, 1)), TraceRow(4.0, 1100, 9, (0, 2, 3))]
    first, second = replayed(rows, rate=0.25, limit=9)
    assert (first.time, second.time) == (0, 8)
    assert (len(first.tokens()), len(second.tokens())) == (600, 1100)
    assert common(first.tokens(), second.tokens()) == 512


@pytest.mark.parametrize(
    "text",
    [AZURE, "\ufeff" + AZURE.replace("\n", "\r\n"), AZURE.replace(",", ";"), "A title\n" + AZURE],
)
def test_azure_has_no_shared_prefixes(tmp_path, text):
    rows = read(tmp_path, "t.csv", text)
    assert rows[1].time - rows[0].time == 1.75
    first, second = replayed(rows, rate=1, limit=40)
    assert [(a.size, a.length) for a in (first, second)] == [(300, 40), (20, 1)]
    assert common(first.tokens(), second.tokens()) == 0


@pytest.mark.parametrize(
    "name, text, cause",
    [
        ("t.jsonl", "", "two or more different times"),
        ("t.jsonl", mooncake() * 2, "two or more different times"),
        ("t.jsonl", mooncake() + '{"timestamp": 1', "line 2: not valid JSON"),
        ("t.jsonl", '{"timestamp": 1}', "line 1: it has no input_length"),
        ("t.jsonl", "[1]", "line 1: a request must be an object"),
        ("t.jsonl", mooncake(output_length=-1), "line 1: output_length"),
        ("t.jsonl", mooncake(timestamp=float("nan")), "line 1: timestamp"),
        ("t.jsonl", mooncake(hash_ids=list(range(38))), "one for every 512"),
        ("t.csv", HEADER + "01/02/2024 10:00,1,1\n", "line 2: timestamp"),
        ("t.csv", AZURE.replace("300", "many"), "line 2: contexttokens"),
        ("t.csv", "a,b\n1,2\n", r"no column is called timestamp \(found 'a, b'\)$"),
        ("t.ods", "", "must end in"),
    ],
)
def test_a_bad_trace_is_refused_in_one_line(tmp_path, name, text, cause):
    with pytest.raises(UserError, match=cause) as error:
        read(tmp_path, name, text)
    assert name in str(error.value) and "\n" not in str(error.value)
