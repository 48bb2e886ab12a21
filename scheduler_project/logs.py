import logging
import re


def without_query(record: logging.LogRecord) -> bool:
    """Cut the query, which may hold a password, from a request line that `runserver` logs."""
    record.msg, record.args = re.sub(r"\?.*(?= HTTP/)|\?.*", "", record.getMessage()), ()
    return True
