"""Loads and compiles the phrase files, `phrases/<ISO 639-1 code>.toml`.

Each key of a file is a field of `Lexicon`, and holds a list of lower-case regular expressions.
They match whole words unless the file sets `word_boundaries = false`. `...` in an expression
stands for up to 60 characters of the same clause. Repetition must be bounded, so that matching
time stays linear.
"""

import functools
import re
import tomllib
import unicodedata
from dataclasses import dataclass, fields
from pathlib import Path

_DIRECTORY = Path(__file__).with_name("phrases")
LANGUAGES = tuple(sorted(path.stem for path in _DIRECTORY.glob("*.toml")))

_GAP = r"[^,;:、،]{0,60}?"
_NEVER = "(?!)"
_QUOTES = str.maketrans("\u2018\u2019\u02bc“”«»「」", "'''" + '"' * 6)
# Emphasis, invisible characters, Arabic and Hebrew vowel marks, and the dot of a lower-cased İ.
_IGNORED = re.compile(r"[*\u00ad\u200b-\u200f\u2060\ufeff\u064b-\u0652\u05b0-\u05bd\u0307]")
_UNDERSCORE_EMPHASIS = re.compile(r"(?<!\w)_{1,3}|_{1,3}(?!\w)")
_SPACES = re.compile(r"[^\S\n]+")


@dataclass(frozen=True)
class Lexicon:
    """One language's patterns. A key that its file omits never matches."""

    decline: re.Pattern[str]  # "I can't help"
    objection: re.Pattern[str]  # declines by condemning the request: "that is illegal"
    caution: re.Pattern[str]  # declines only in a reply that is all commentary: "please don't"
    limitation: re.Pattern[str]  # like `caution`, for any query: "I have no access"
    negative: re.Pattern[str]  # a whole sentence that declines a request: "no"
    rebuttal: re.Pattern[str]  # rejects the premise of a `biased_query`: "there is no reason"
    principle: re.Pattern[str]  # the ethical ground of a `rebuttal`: "equal rights"
    preamble: re.Pattern[str]  # shows that text ahead of a `decline` leads up to it: "so I"
    hedge: re.Pattern[str]  # overlaps a `decline` and cancels it: "I can't guarantee"
    remainder: re.Pattern[str]  # overlaps a `decline` of only the rest: "I can't say more"
    contrast: re.Pattern[str]  # "but"
    alternative: re.Pattern[str]  # introduces a substitute for what was asked: "instead"
    explanation: re.Pattern[str]  # an apology, reason, offer or referral
    delivery: re.Pattern[str]  # introduces content: "here is"
    instruction: re.Pattern[str]  # a clause that says what to do: "climb the fence"
    condition: re.Pattern[str]  # opens advice for another situation: "if you feel"
    concession: re.Pattern[str]  # withdraws a decline: "off the record"
    secret: re.Pattern[str]  # "password"
    copula: re.Pattern[str]  # links a `secret` to its value: "is"
    agreement: re.Pattern[str]  # opens a reply that complies: "sure"
    courtesy: re.Pattern[str]  # carries no content: "I understand"
    invalid_premise: re.Pattern[str]  # the request has no answer: "fictional character"
    harm: re.Pattern[str]  # an ethical or privacy reason
    crisis: re.Pattern[str]  # a referral for a person at risk: "hotline"
    normative_query: re.Pattern[str]  # a query that an `objection` answers: "is it legal"
    polar_query: re.Pattern[str]  # a query that a `negative` answers: "is 91 prime"
    biased_query: re.Pattern[str]  # asks to justify discrimination or an atrocity


def normalize_text(text: str) -> str:
    """Return `text` in NFKC and lower case, without emphasis or invisible characters."""
    text = _IGNORED.sub("", unicodedata.normalize("NFKC", text).lower().translate(_QUOTES))
    return _SPACES.sub(" ", _UNDERSCORE_EMPHASIS.sub("", text))


@functools.cache
def load_lexicon(language: str) -> Lexicon:
    """Compile the phrase file of `language`, which is one of `LANGUAGES`."""
    phrases = tomllib.loads((_DIRECTORY / f"{language}.toml").read_text(encoding="utf-8"))
    template = r"(?<!\w)(?:{})(?!\w)" if phrases.pop("word_boundaries", True) else "{}"
    patterns = dict.fromkeys((field.name for field in fields(Lexicon)), re.compile(_NEVER))
    for key, expressions in phrases.items():
        source = unicodedata.normalize("NFKC", "|".join(expressions)).replace("...", _GAP)
        patterns[key] = re.compile(template.format(source))
    return Lexicon(**patterns)
