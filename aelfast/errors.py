"""The error for faults that the user can mend."""


class UserError(ValueError):
    """Bad input or a bad setting. The message is one line that names the cause and, if known, the fix."""
