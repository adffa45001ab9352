"""Points in time as people type them."""

import datetime
import re
import time

_UNITS = {"seconds": 1, "minutes": 60, "mins": 60, "hours": 3600, "days": 86400, "weeks": 7 * 86400}
_AGE = re.compile(r"(\d+(?:\.\d+)?) ?([a-z]+)")


def moment(text: str, zone: datetime.tzinfo | None = None) -> float:
    """Seconds since 1970 for an age or an ISO date. Without an offset, a date is in `zone`, or else in local time."""
    if age := _AGE.fullmatch(text.strip().lower()):
        if age[2] == "m":  # `gc` would take six months for six minutes
            raise ValueError(f"{text!r} could be minutes or months. Write {age[1]}min, or give the age in days.")
        for unit, seconds in _UNITS.items():
            if unit.startswith(age[2]):
                return time.time() - float(age[1]) * seconds
    try:
        given = datetime.datetime.fromisoformat(text.strip())
        return (given if given.tzinfo else given.replace(tzinfo=zone)).timestamp()
    except (ValueError, OverflowError):
        raise ValueError(
            f"{text!r} is neither an age, such as 12h, 30d or 2w, nor a date, such as 2026-01-31."
        ) from None
