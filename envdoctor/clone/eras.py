"""Which torch and which Python were in use at a date. These are only first guesses."""

from datetime import date, timedelta
from typing import Optional

from envdoctor.knowledge.tables import torch_releases
from envdoctor.model.units import MajorMinor, numbers

YEAR = timedelta(days=365)
# The year and month in which each series of torch was first published.
_TORCH = {
    "0.4": (2018, 4), "1.0": (2018, 12), "1.1": (2019, 5), "1.2": (2019, 8), "1.3": (2019, 10),
    "1.4": (2020, 1), "1.5": (2020, 4), "1.6": (2020, 7), "1.7": (2020, 10), "1.8": (2021, 3),
    "1.9": (2021, 6), "1.10": (2021, 10), "1.11": (2022, 3), "1.12": (2022, 6), "1.13": (2022, 10),
    "2.0": (2023, 3), "2.1": (2023, 10), "2.2": (2024, 1), "2.3": (2024, 4), "2.4": (2024, 7),
    "2.5": (2024, 10), "2.6": (2025, 1), "2.7": (2025, 4), "2.8": (2025, 8), "2.9": (2025, 10),
    "2.10": (2026, 1), "2.11": (2026, 3), "2.12": (2026, 5), "2.13": (2026, 7), "2.14": (2026, 9),
}  # fmt: skip
TORCH_DATES = {MajorMinor.parse(series): date(*month, 28) for series, month in _TORCH.items()}
NUMPY_WITH_ALIASES = date(2022, 12, 1)  # the next release removed np.float and np.int
OLDEST_PYTHON = MajorMinor(3, 6)  # envdoctor's workers need it
OLDEST_GUESSED_PYTHON = MajorMinor(3, 8)  # an older one is chosen only if a pin or a trial asks


def date_of_torch(release: str) -> Optional[date]:
    return TORCH_DATES.get(MajorMinor.parse(release)) if numbers(release) else None


def torch_at(day: date) -> Optional[str]:
    """Return the release that was usual on a day, or None if that may be newer than the table.

    Nothing before the tables of builds is guessed, since later releases run most of that code.
    """
    if day > max(TORCH_DATES.values()) + YEAR / 4:
        return None
    listed = [row.version for row in torch_releases()]
    known = [each for each in listed if (date_of_torch(each) or date.max) <= day]
    oldest = [each for each in listed if numbers(each)[:2] == numbers(listed[0])[:2]]
    return (known or oldest)[-1]


def wheels_since(python: MajorMinor) -> date:
    """Return when most packages had wheels for a Python: about seven months after its release."""
    early = {6: date(2018, 1, 1), 7: date(2019, 2, 1)}
    return early.get(python.minor) or date(2012 + python.minor, 5, 31)


def python_at(day: date) -> MajorMinor:
    """Return the Python that most projects used on a day."""
    return max(OLDEST_GUESSED_PYTHON, MajorMinor(3, (day - YEAR * 1.4).year - 2012))
