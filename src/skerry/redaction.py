"""Keeping the passwords and signatures of URLs out of all that is shown or stored."""

import re
from typing import Any

HIDDEN = "REDACTED"
_PASSWORD = re.compile(r"(://[^/:@\s]*:)[^/\s]+(?=@)")
_SIGNED = re.compile(r"""([?&][\w.-]*(?:sig|signature|token|key|credential|password|secret|auth)=)[^&#\s'"]+""", re.I)


def redacted(value: Any) -> Any:
    """Text, or any JSON."""
    if isinstance(value, dict):
        return {key: redacted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [redacted(item) for item in value]
    if isinstance(value, str) and "://" in value:
        return _SIGNED.sub(rf"\1{HIDDEN}", _PASSWORD.sub(rf"\1{HIDDEN}", value))
    return value
