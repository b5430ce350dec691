"""The one kind of error that the command line prints without a traceback."""


class UsageError(ValueError):
    """Something that the user can mend: a setting, a file, the data. The message names the cause."""
