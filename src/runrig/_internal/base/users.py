"""The names of Unix users."""

import pwd


def user_name(uid: int) -> str:
    """Return the user's name, or the number itself if it has none, as in many containers."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
