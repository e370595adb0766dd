"""The ways in which a question can go unanswered."""


class UsageError(ValueError):
    """Wrong usage or unreadable input. The message is one line that names the cause."""


class Unknown(Exception):
    """A fact could not be found out. The message says why."""


class NotApplicable(Exception):
    """A fact or a check has no meaning here. The message says why."""


class StepFailed(Exception):
    """A change could not be made or undone. The message says why."""
