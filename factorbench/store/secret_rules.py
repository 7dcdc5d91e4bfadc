"""Finds secrets in text: by their shape, by the name that they are given, and by their place in a URL.

The shapes of services' tokens come from detect-secrets. Only its regular expressions are used, so nothing is ever sent
to a service to be verified. Its entropy rules are left out, since they take every checksum and commit for a secret.
Every search here looks a bounded way ahead, so the time is linear in the length of the text.
"""

import functools
import importlib
import re
import urllib.parse
from collections.abc import Iterator

from factorbench.design import secret_names
from factorbench.design.secret_names import announces_secret, hints_at_secret

Span = tuple[int, int]
MARK = "[secret]"
NUMBERED_MARK = re.compile(r"REDACTED-(\d{1,9})")
"""The pattern of the mark that replaces a design's secret. It is plain YAML, and its number tells levels apart."""
MAX_PRIVATE_KEY_LENGTH = 16_384

_DETECTORS = {
    "artifactory": "ArtifactoryDetector",
    "aws": "AWSKeyDetector",
    "azure_storage_key": "AzureStorageKeyDetector",
    "discord": "DiscordBotTokenDetector",
    "github_token": "GitHubTokenDetector",
    "gitlab_token": "GitLabTokenDetector",
    "jwt": "JwtTokenDetector",
    "mailchimp": "MailchimpDetector",
    "openai": "OpenAIDetector",
    "pypi_token": "PypiTokenDetector",
    "sendgrid": "SendGridDetector",
    "slack": "SlackDetector",
    "square_oauth": "SquareOAuthDetector",
    "stripe": "StripeDetector",
    "telegram_token": "TelegramBotTokenDetector",
    "twilio": "TwilioKeyDetector",
}
_MORE_SHAPES = (
    r"hf_[A-Za-z0-9]{30,}",
    r"github_pat_\w{22,}",
    r"wandb_v1_\w{30,}",
    r"nvapi-[\w-]{40,}",
    r"npm_[A-Za-z0-9]{36}",
    r"AIza[\w-]{35}",
    r"sk-(?<![A-Za-z]sk-)(?:(?:ant|proj|svcacct)-[\w-]{20,}|[A-Za-z0-9]{32,})",
)
"""The shapes of Hugging Face, GitHub, W&B, NVIDIA, npm, Google, Anthropic and OpenAI tokens that detect-secrets lacks.
"""
_LONG_WORD = re.compile(r"[\w+/=.:-]{20,4096}", re.ASCII)
_REST_OF_WORD = re.compile(r"[\w-]*", re.ASCII)

_KEYWORD = re.compile(
    rf"(?:{'|'.join(secret_names.KEYWORDS)})[\w-]{{0,60}}+(?:\.(?:url|uri|endpoint|api|login)\b)?", re.ASCII
)
_LOWER_CASE = str.maketrans("ABCDEFGHIJKLMNOPQRSTUVWXYZ", "abcdefghijklmnopqrstuvwxyz")
_QUOTE = r"""\\?["']"""
_GAP = r"(?:[ \t]|\x1b\[[\d;]{0,12}m){0,40}+"
"""The pattern of a gap between words, which is spaces and a terminal's colour codes."""
_QUOTED = rf"[bfru]?(?P<quote>{_QUOTE})(?:(?:Bearer|Basic|[Tt]oken) )?(?P<quoted>[^\r\n]{{0,4096}}?)(?P=quote)"
_BARE = r"""(?:(?:Bearer|Basic|[Tt]oken) )?(?P<bare>[^\s"'`\\\x1b\x00]{1,4096})"""
_ASSIGNED = re.compile(
    rf"(?:{_QUOTE})?\]?(?:: ?str(?= ?=))?{_GAP}(?:==|=>|:=|:-|[:=]){_GAP}(?:{_QUOTED}|{_BARE})"
    rf"|{_QUOTE},\s{{0,40}}(?:type=str,\s{{0,40}})?default="
    + _QUOTED.replace("quote", "default_quote").replace("default_quoted", "default")
)
_NEXT_ARGUMENT = re.compile(
    rf"(?:{_QUOTE})?(?:,\s{{0,80}}|[ \t]{{0,9}}\r?\n[ \t]{{0,80}}- +|(?:[ \t]|\\\r?\n){{1,80}})(?:{_QUOTED}|{_BARE})"
)
_END_OF_BARE_VALUE = re.compile(r"[,;&](?=[\w-]{1,60}=)|[,;)\]}]+$|(?<!\$)\{")
_END_OF_BARE_URL = re.compile(r"[,;](?=[\w-]{1,60}=)|[;|]|&&|[,)\]}]+$|(?<!\$)\{")
_NOT_A_VALUE = re.compile(
    r"(?i:true|false|none|null|nil|yes|no|on|off|unset|auto|default|required|missing|str)$|[-+]?\d{0,5}(\.\d+)?(e[-+]?\d+)?$"
    r"|\$[{(]|\$[A-Z_]+$|\$\d$|[{<\[(|>=]|%[(s]|\*+$|--?[a-z][a-z-]*$|(~|\.{1,2})?/[\w.-]+/|\./"
)
_EXPRESSION = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*[(\[]|(args|self|os|config|cfg|opts?|settings)\.\w")
_IDENTIFIER = re.compile(r"[A-Za-z_][\w.]*:?")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_SYLLABLES = re.compile(r"(?=.{3})(?:[^aeiouy]{0,3}+[aeiouy]{1,2}+(?![aeiouy]))+[^aeiouy]{0,3}")
_URL = re.compile(r"(?:[a-z][a-z0-9+]{0,20}://|(?=[\w-]+\.[\w.:-]+/))(?P<host>[^\s/?]+)(?P<rest>\S*)")

_REST_OF_URL = r"(?P<value>[\w.~%@:/?&=+-]{0,2048}[\w=/-])"
_HOOK_PLACES = (
    r"hooks\.slack\.com/(?:services|workflows|triggers|actions)/",
    r"/services/(?=T[A-Z0-9]+/B[A-Z0-9]+/)",
    r"/webhooks/(?=\d{6,}/)",
    r"/webhookb2/",
    r"outlook\.office(?:365)?\.com/webhook/",
    r"hooks\.zapier\.com/hooks/catch/",
    r"maker\.ifttt\.com/trigger/[\w/-]{1,100}/with/key/",
    r"api\.telegram\.org/bot",
    r"events\.pagerduty\.com/integration/",
    r"hc-ping\.com/",
    r"cronitor\.link/",
    r"nosnch\.in/",
    r"ntfy\.sh/(?!docs\b)",
    r"://(?:(?<=slack://)|(?<=discord://)|(?<=msteams://)|(?<=tgram://)|(?<=pover://))",
)
"""What comes before the key in the URLs of chat hooks and monitors, and in Apprise's forms of them.

Some have no host, since the errors of `requests` give the host and the path apart.
"""
_ANY_URL = re.compile(rf"://{_REST_OF_URL}")
_BEFORE_A_KEY = re.compile(r"^(?:web)?hooks?\.[^/]+/|/(?:[\w-]*webhooks?|hooks?|ping|heartbeat|api/push)/")
_AFTER_WEBHOOK = re.compile(
    r"""hooks?(?:[\s"'=:,.<>{(\[|_-]|url|uri|endpoint|default|to|at|is){1,100}+(?=https?://)"""
    r"""|hooks?["']?: ?\{?(?:\r?\n(?P<indent> ++)[^\r\n]{0,200}+(?:\r?\n(?P=indent)[^\r\n]{0,200}+){0,8}?"""
    r"""\r?\n(?P=indent))["']?url["']?: ["']?(?=https?://)"""
)
"""The pattern of what leads from the word `webhook` to its URL, in a sentence, a list or a nested setting."""
_LISTED_URL = re.compile(rf"""(?:["']?[\s,]{{1,40}}+(?:- )?["']?)?(?=https?://){_REST_OF_URL}""")

_IN_PLACE = (
    re.compile(r"://[^\s/:\"']{0,256}:(?!\d+[,;])(?P<value>[^\s/\"\\]{1,1024})@"),
    re.compile(r"://(?P<value>[\w-]{20,256}):?(?:x-oauth-basic)?@"),
    *(re.compile(rf"{place}(?!REDACTED-){_REST_OF_URL}") for place in _HOOK_PLACES),
    re.compile(r"://(?P<value>\w{12,64})\.m\.pipedream\.net"),
    re.compile(
        r"=(?:(?<=Signature=)|(?<=[?&;]signature=)|(?<=[?&;]sig=)|(?<=[?&]hmac=)|(?<=[?&]rlkey=))"
        r"(?P<value>[\w%~+/=-]{16,4096})"
    ),
    re.compile(r"azurewebsites\.net/[^\s?]{0,200}\?code=(?P<value>[\w%=/-]{16,256})"),
    re.compile(r"Bearer (?P<value>[\w.~+/=-]{16,4096})"),
    re.compile(r"wandb[ .]login[ (\"']{1,3}(?:--relogin )?(?P<value>[\w-]{32,256})"),
    re.compile(r"curl [^\r\n]{0,200}?(?:-u|--user) ?[\"']?[^\s:]{1,80}:(?P<value>[^\s\"']{1,256})"),
    re.compile(r"(?:docker login [^\r\n\\]{0,200}?|sshpass )-p [\"']?(?P<value>[^\s\"']{1,256})"),
)
_KEY_BOUNDARY = re.compile(r"-----(BEGIN|END) [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----")
_KEY_LINE = re.compile(r"[A-Za-z0-9+/=]{40,}")


def find(text: str, python: bool = False) -> list[Span]:
    """Return where the secrets in `text` lie. In Python source, a bare word after a name is taken for code."""
    lower_case = text.translate(_LOWER_CASE)
    return [*by_shape(text), *_by_name(text, lower_case, python), *_after_webhook(lower_case, text)]


def by_shape(text: str) -> Iterator[Span]:
    """Yield the secrets that need no name beside them: services' tokens, private keys and the keys in URLs."""
    # A log repeats most of its long words, and the rules need to see each only once.
    if words := set(_LONG_WORD.findall(text)):
        if tokens_in := _tokens_in(words):
            for word in _LONG_WORD.finditer(text):
                yield from ((word.start() + start, word.start() + end) for start, end in tokens_in.get(word[0], ()))
        yield from _private_keys(text)
    for rule in _IN_PLACE:
        yield from (match.span("value") for match in rule.finditer(text) if _is_a_value(match["value"]))
    for url in _ANY_URL.finditer(text):
        if (before := _BEFORE_A_KEY.search(url["value"])) and any(keys_in(url["value"][before.end() :])):
            yield url.start("value") + before.end(), url.end()


def is_secret(name: str, value: str) -> bool:
    """Return whether a variable, option or key of this name holds a secret when it has this value."""
    if not _is_a_value(value):
        return False
    if secret_names.names_notifier(name) and _is_hook(name, value):
        return True
    if not announces_secret(name):
        if secret_names.names_service(name) and _is_a_key(value):
            return True
        return hints_at_secret(name) and looks_random(value)
    # A language model's log says `token: the`.
    return len(value) >= 8 or name.lstrip("-").lower() not in ("token", "auth", "pat", "cookie")


def keys_in(text: str) -> Iterator[str]:
    """Yield the parts of a URL, or of a piece of one, that look like keys."""
    for part in re.split(r"[^\w-]+", urllib.parse.unquote(text)):
        if _UUID.fullmatch(part.lower()) or (len(part) >= 16 and _is_gibberish(part)):
            yield part


def parts_of_url(secret: str) -> list[str]:
    """Return the parts of a secret URL that would give it away if a program printed them alone."""
    url = _URL.fullmatch(secret)
    rest = url["rest"] if url else secret
    has_own_path = url is not None and re.search(r"/.+/.*\d|/.*\d.*[A-Za-z].*\d", rest) is not None and len(rest) >= 12
    return [*([rest] if has_own_path else []), *keys_in(rest)] if "/" in secret else []


def _is_hook(name: str, value: str) -> bool:
    url = _URL.fullmatch(value)
    if secret_names.names_webhook(name):
        # A URL whose key is a variable or a mark has nothing left to hide.
        is_open = url is not None and len(url["rest"]) > 1 and not re.search(r"\$|REDACTED-|\[secret", url["rest"])
        return is_open or any(keys_in(value))
    return any(keys_in(value)) if url else _is_a_key(value)


def _is_a_key(value: str) -> bool:
    """Return whether the whole value looks like a service's key, and not like the name of a project or a model."""
    if _UUID.fullmatch(value):
        return True
    key = re.fullmatch(r"(?:[a-z]{2,8}[_-]){0,2}([A-Za-z0-9+]{20,}=*)", value)
    return key is not None and _is_gibberish(key[1])


def _is_gibberish(text: str) -> bool:
    """Return False for text of which a good part reads as words, such as `ResNet50Baseline2024`, and for a number."""
    if re.fullmatch(r"[0-9a-f]+", text):
        return not text.isdecimal()
    if max(map(len, re.split(r"[_-]", text))) < 12:
        return False
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", text)
    # A short run of capitals is an abbreviation in a name, but most of a key's are as short, so it counts as no word.
    long_words = [word.lower() for word in words if len(word) > 3 or not word.isupper()]
    readable = sum(len(word) for word in long_words if _SYLLABLES.fullmatch(word))
    return readable < 0.7 * sum(map(str.isalpha, text)) or len(text) < 2.7 * len(words)


def _is_a_value(value: str) -> bool:
    """Return False for switches, small numbers, paths, references to variables and marks, which are not secrets."""
    return not _NOT_A_VALUE.match(value) and not NUMBERED_MARK.fullmatch(value)


def looks_random(value: str) -> bool:
    if " " in value or value.startswith("/"):
        return False
    pieces = re.findall(r"[A-Za-z0-9+/]{16,}", value)
    return _is_a_key(value) or any(re.search(r"\d[A-Za-z]+\d", piece) for piece in pieces)


@functools.cache
def _shapes() -> list[re.Pattern[str]]:
    detectors = [
        getattr(importlib.import_module(f"detect_secrets.plugins.{module}"), name)
        for module, name in _DETECTORS.items()
    ]
    return [*(rule for detector in detectors for rule in detector.denylist), *map(re.compile, _MORE_SHAPES)]


def _tokens_in(words: set[str]) -> dict[str, list[Span]]:
    """Return the spans of the tokens inside each word that holds any."""
    # The words are two newlines apart, since a rule may consume one on either side of its match.
    joined = "\n" + "\n\n".join(words) + "\n"
    spans: dict[str, list[Span]] = {}
    for rule in _shapes():
        for match in rule.finditer(joined):
            token = match[0].strip("\n=:")
            # Artifactory's rule would also take a class such as APEXFusedLayerNormAffine.
            if token.startswith("AP") and token.isalpha():
                continue
            start = joined.index(token, match.start())
            rest = _REST_OF_WORD.match(joined, start + len(token))
            assert rest is not None
            word_start = joined.rfind("\n", 0, start) + 1
            word = joined[word_start : joined.index("\n", start)]
            spans.setdefault(word, []).append((start - word_start, rest.end() - word_start))
    return spans


def _private_keys(text: str) -> Iterator[Span]:
    """Yield each key from its first line to its last. The tail of a log may hold only one of the two."""
    boundaries = list(_KEY_BOUNDARY.finditer(text))
    for position, boundary in enumerate(boundaries):
        if boundary[1] == "BEGIN":
            following = boundaries[position + 1] if position + 1 < len(boundaries) else None
            end = min(boundary.end() + MAX_PRIVATE_KEY_LENGTH, following.start() if following else len(text))
            lines = list(_KEY_LINE.finditer(text, boundary.end(), end))
            if lines:
                is_whole = following is not None and following[1] == "END" and following.start() == end
                yield boundary.start(), following.end() if following and is_whole else lines[-1].end()
            continue
        could_be_truncated = position == 0 and boundary.start() < MAX_PRIVATE_KEY_LENGTH
        if could_be_truncated and (first := _KEY_LINE.search(text, 0, boundary.start())):
            yield first.start(), boundary.end()


def _after_webhook(lower_case: str, text: str) -> Iterator[Span]:
    """Yield the URLs with a key that follow the word `webhook` without being assigned to it."""
    done_until = 0
    for word in _AFTER_WEBHOOK.finditer(lower_case):
        position = word.end()
        while position >= done_until and (url := _LISTED_URL.match(text, position)):
            position = done_until = url.end()
            if any(keys_in(url["value"])):
                yield url.span("value")


def _by_name(text: str, lower_case: str, python: bool) -> Iterator[Span]:
    done_until = 0
    for keyword in _KEYWORD.finditer(lower_case):
        start, end = keyword.span()
        if start < done_until:
            continue
        # The name may begin before its keyword, as HF_TOKEN does.
        before = _REST_OF_WORD.match(text[max(0, start - 60) : start][::-1])
        assert before is not None
        start -= before.end()
        name = text[start:end]
        if not _may_name_secret(name):
            continue
        match = _ASSIGNED.match(text, end)
        is_first_argument = text[max(0, start - 2) : start] in ('("', "('")
        if match is None and (name.startswith("-") or (is_first_argument and name.isupper())):
            match = _NEXT_ARGUMENT.match(text, end)
        if match and (span := _secret_of(name, match, python)):
            done_until = span[1]
            yield span


@functools.lru_cache(maxsize=4096)
def _may_name_secret(name: str) -> bool:
    rules = (hints_at_secret, announces_secret, secret_names.names_service, secret_names.names_notifier)
    return any(rule(name) for rule in rules)


def _secret_of(name: str, match: re.Match[str], python: bool) -> Span | None:
    """Return the span of the value that `match` found after `name`, if it is a secret."""
    group = next(group for group in ("quoted", "default", "bare") if match.groupdict().get(group) is not None)
    start, value = match.start(group), match[group]
    if group == "bare":
        # The fields of a URL's query belong to it.
        is_url = value.startswith(("http://", "https://"))
        if ending := (_END_OF_BARE_URL if is_url else _END_OF_BARE_VALUE).search(value):
            value = value[: ending.start()]
        is_code = python and not is_url and _IDENTIFIER.match(value) and not looks_random(value)
        if _EXPRESSION.match(value) or is_code:
            return None
    return (start, start + len(value)) if is_secret(name, value) else None
