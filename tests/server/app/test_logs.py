import json
import logging

import pytest

from actfeed_server.app.logs import log_to_stderr

NAME = 'run\n{"level": "error"} \x1b[2J \u202e%s'


@pytest.fixture
def log(capsys):
    def lines(log_format, count=1):
        handler = log_to_stderr(log_format)
        for _ in range(count):
            facts = {"msg": "stream opened", "levelname": "INFO", "created": 0, "run": NAME}
            handler.handle(logging.makeLogRecord(facts))
        logging.getLogger().removeHandler(handler)
        return capsys.readouterr().err.splitlines()

    return lines


def test_a_name_stays_one_value_on_one_line(log):
    [as_json], [as_text] = log("json"), log("text")
    time = "1970-01-01T00:00:00.000+00:00"
    assert json.loads(as_json) == {
        "time": time,
        "level": "info",
        "event": "stream opened",
        "run": NAME,
    }
    assert as_text == f"{time} info stream opened run={json.dumps(NAME)}"
    assert (as_json + as_text).isprintable()


def test_a_flood_of_one_event_is_cut_short_with_a_note(log):
    lines = log("json", 1500)
    assert len(lines) == 1200
    assert "dropped" in json.loads(lines[-1])["note"]
