import pytest

from tailstop.providers.streams import splitter_for

BODY = b'{"a": 1}\n{"b": "two"}\r\n\n{"c": 3}'


@pytest.mark.parametrize("size", [1, 2, 5, 9, len(BODY)])
def test_lines_are_found_wherever_the_chunks_end(size):
    splitter = splitter_for("application/x-ndjson")
    events = [event for start in range(0, len(BODY), size) for event in splitter.split(BODY[start : start + size])]
    events += splitter.end()

    assert [event.data for event in events if event.data] == [b'{"a": 1}', b'{"b": "two"}', b'{"c": 3}']
    assert b"".join(event.wire for event in events) == BODY
