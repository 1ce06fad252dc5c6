"""Redacts credentials from results and labels."""

import re
from typing import Any

from corl_bench.utils.hashing import hash_json

_CREDENTIAL_NAME = re.compile(
    r"(^|_)(pass(word|wd|phrase)|secrets?|credentials?|auth(orization)?|(api|access|private|license|secret)_?keys?"
    r"|(api|access|auth|bearer|refresh|hf|hub|github|slack|bot)_?token|webhook|dsn)(_|$)"
)
_AMBIGUOUS_NAME = re.compile(r"(^|_)(key|token|pwd)$")
"""`wandb_key` is a credential and `observation_key` is not, so the value decides."""
_PLAIN_WORD = re.compile(r"[A-Za-z_./<>|\[\] ]{0,23}|.{0,5}")
_CREDENTIAL_VALUE = re.compile(
    r"(?<=://)[^/\s:@]*:[^/\s@]+(?=@)"  # The user and password of a URL.
    r"|(?i:(?<=token=)|(?<=key=)|(?<=secret=)|(?<=password=)|(?<=bearer ))[^\s&]+"
    r"|\b(?:sk-|hf_|gh[pousr]_|github_pat_|glpat-|xox[abp]-|wandb_v1_)[\w-]{16,}|\bAKIA[A-Z0-9]{16}\b"
    r"|(?s:-----BEGIN [A-Z ]*PRIVATE KEY-----.*)"
)


def is_credential_name(name: str) -> bool:
    """Return whether an attribute, key or environment variable called `name` holds a credential."""
    return bool(_CREDENTIAL_NAME.search(_to_snake_case(name)))


def redact_credentials(value: Any) -> Any:
    """Return the JSON `value` without the entries and substrings that look like credentials.

    An entry that is certainly a credential is omitted, so that a new key does not change a row. One that may be an
    option is replaced by 16 bits of its hash, which distinguish options and do not reveal a secret.
    """
    if isinstance(value, str):
        return _CREDENTIAL_VALUE.sub(lambda match: _mask_text(match[0]), value)
    if isinstance(value, list | tuple):
        return [redact_credentials(item) for item in value]
    if not isinstance(value, dict):
        return value
    redacted = {}
    for name, item in value.items():
        name = str(name)
        if is_credential_name(name) and not isinstance(item, int | float):
            continue
        if isinstance(item, str) and _AMBIGUOUS_NAME.search(_to_snake_case(name)) and not _PLAIN_WORD.fullmatch(item):
            item = _mask_text(item)
        redacted[name] = redact_credentials(item)
    return redacted


def _mask_text(text: str) -> str:
    return f"<redacted {hash_json(text)[:4]}>"


def _to_snake_case(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
