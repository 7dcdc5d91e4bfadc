"""Decides from the name of a variable, option or key whether its value is a secret.

Training code is full of tokens and keys that are no secrets, such as `MAX_TOKENS`, `--eos-token` and `--sort-key`. A
name is therefore judged by its whole words, and by the words around them.
"""

import functools
import itertools
import re

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_ALWAYS_SECRET = re.compile(r"\w*(password|passwd|passphrase|secret|apikey|accesskey|credentials?)|authorization")
_SECRET_AT_THE_END = re.compile(r"\w*token|pat|auth|cookie")
_SECRET_WHEN_QUALIFIED = {"key", "keys", "tokens", "pass", "pwd", "webhook"}
_QUALIFIERS = {
    "api", "access", "account", "admin", "auth", "bearer", "client", "deploy", "encryption", "license", "master",
    "private", "refresh", "secret", "service", "session", "signing", "ssh", "storage", "user",
    "database", "db", "ftp", "mysql", "proxy", "redis", "smtp",
    "anthropic", "aws", "azure", "comet", "gh", "github", "gitlab", "hf", "hub", "huggingface", "kaggle", "neptune",
    "ngc", "npm", "openai", "pypi", "slack", "tf", "wandb",
}  # fmt: skip
_ORDINARY_BEFORE = {
    "max", "min", "num", "n", "per", "no", "use", "disable", "enable", "implicit", "skip", "add", "public",
    "bos", "cls", "class", "end", "eod", "eos", "eot", "mask", "pad", "sep", "special", "start", "stop", "unk",
    "first", "last", "next", "image", "input", "output", "label", "text", "prompt",
    "cache", "data", "group", "index", "json", "metric", "partition", "primary", "rng", "sort",
}  # fmt: skip
_ORDINARY_AFTER = {
    "file", "path", "dir", "sock", "url", "name", "type", "mode", "method", "env", "var", "stdin", "enabled",
    "id", "ids", "len", "length", "size", "count", "limit", "budget", "dim", "per", "rate", "timeout",
}  # fmt: skip
_HINTS = {"token", "tokens", "key", "keys", "auth", "pat", "cookie", "pass", "pwd", "sig", "signature", "bearer"}
_SERVICES = {
    "wandb", "comet", "cometml", "neptune", "clearml", "mlflow", "swanlab", "dagshub", "roboflow", "kaggle", "ngc",
    "hf", "huggingface", "openai", "anthropic", "sentry", "datadog", "pagerduty", "pushover", "telegram",
}  # fmt: skip
"""The services whose key may be given under their bare name. GitHub is not one, since a commit would pass for a key."""
_ABOUT_A_SERVICE = {"api", "login", "ml", "ai", "hub"}
_NOTIFIERS = {
    "webhook", "hook", "slack", "discord", "teams", "mattermost", "notif", "ntfy", "alert", "callback", "healthcheck",
    "heartbeat", "ping", "signed", "presigned",
}  # fmt: skip
"""The beginnings of the words that name a URL which works for anyone who knows it."""
_OF_A_CHECKSUM = {"commit", "revision", "sha", "hash", "checksum", "digest"}
KEYWORDS = sorted({
    "token", "secret", "pass", "key", "auth", "credential", "cookie", "pwd", "pat", "sig", "hugging", "health",
    *_SERVICES, *_NOTIFIERS,
})  # fmt: skip
"""Every name that a function here accepts holds one of these, so a search of a long text can start from them."""


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


@functools.lru_cache(maxsize=4096)
def announces_secret(name: str) -> bool:
    """Return whether the name alone says that its value is a secret, as `HF_TOKEN` and `--api-key` do."""
    words = _words(name)
    # HF_TOKEN_2 is judged as HF_TOKEN is.
    while words and words[-1].isdecimal():
        words.pop()
    if words and words[-1] in _ORDINARY_AFTER:
        return False
    for position, word in enumerate(words):
        before = words[position - 1] if position else ""
        if before in _ORDINARY_BEFORE:
            continue
        is_last = position == len(words) - 1
        if _ALWAYS_SECRET.fullmatch(word):
            return True
        if _SECRET_AT_THE_END.fullmatch(word) and (before in _QUALIFIERS or is_last):
            return words[0] not in ("use", "no")
        if word in _SECRET_WHEN_QUALIFIED and before in _QUALIFIERS:
            return True
        # A variable such as MISTRAL_KEY is named for a service that no list can know.
        if word == "key" and before and is_last and name.isupper():
            return True
    return False


@functools.lru_cache(maxsize=4096)
def hints_at_secret(name: str) -> bool:
    """Return whether the value is a secret provided that it also looks random, as with `key=` or `TOKEN_FOR_CI`."""
    return any(
        word in _HINTS or _ALWAYS_SECRET.fullmatch(word) or _SECRET_AT_THE_END.fullmatch(word) for word in _words(name)
    )


@functools.lru_cache(maxsize=4096)
def names_service(name: str) -> bool:
    """Return whether the name ends with a service, as `--wandb` and `logger.comet` do and `--hf-revision` does not."""
    words = _words(name)
    while words and words[-1] in _ABOUT_A_SERVICE:
        words.pop()
    return bool(_SERVICES & {"".join(words[-1:]), "".join(words[-2:])})


@functools.lru_cache(maxsize=4096)
def names_notifier(name: str) -> bool:
    """Return whether a URL of this name may hold a key, as that of `--notify` or `HEALTHCHECK_URL` may."""
    words = _words(name)
    if _OF_A_CHECKSUM.intersection(words):
        return False
    joined = [first + second for first, second in itertools.pairwise(words)]
    return "healthcheck" in joined or any(word.startswith(tuple(_NOTIFIERS)) for word in words)


def names_webhook(name: str) -> bool:
    """Return whether a URL of this name is a secret whatever it looks like, as that of `--webhook-url` is."""
    return "webhook" in "".join(_words(name))
