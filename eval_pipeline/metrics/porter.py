"""The Porter stemmer, in NLTK's variant, which published ROUGE scores use.

Importing NLTK takes longer than scoring 10,000 turns. Tests compare this module's output with it.
"""

_IRREGULAR = {
    **{word: word for word in ("sky", "news", "howe", "proceed", "exceed", "succeed")},
    **{word + s: word for word in ("inning", "outing", "canning") for s in ("", "s")},
    "skies": "sky",
    "dying": "die",
    "lying": "lie",
    "tying": "tie",
}
_COMPOUND = {
    "ational": "ate", "tional": "tion", "enci": "ence", "anci": "ance", "izer": "ize",
    "bli": "ble", "entli": "ent", "eli": "e", "ousli": "ous", "ization": "ize", "ation": "ate",
    "ator": "ate", "alism": "al", "iveness": "ive", "fulness": "ful", "ousness": "ous",
    "aliti": "al", "iviti": "ive", "biliti": "ble", "fulli": "ful",
}  # fmt: skip
_DERIVED = {
    "icate": "ic", "ative": "", "alize": "al", "iciti": "ic", "ical": "ic", "ful": "", "ness": "",
}  # fmt: skip
_RESIDUAL = dict.fromkeys((
    "al", "ance", "ence", "er", "ic", "able", "ible", "ant", "ement", "ment", "ent", "ou", "ism",
    "ate", "iti", "ous", "ive", "ize",
), "")  # fmt: skip


def stem_word(word: str) -> str:
    """Return the stem of a lower-case word of three or more letters."""
    if word in _IRREGULAR:
        return _IRREGULAR[word]
    word = _strip_tense(_strip_plural(word))
    if word.endswith("y") and len(word) > 2 and _classify_letters(word)[-2] == "c":
        word = word[:-1] + "i"
    if word.endswith("alli") and _compute_measure(word[:-4]):
        word = word[:-2]
    if word.endswith("logi") and _compute_measure(word[:-3]):
        word = word[:-1]
    word = _replace_suffix(_replace_suffix(word, _COMPOUND, 1), _DERIVED, 1)
    word = _replace_suffix(word, {"ion": ""} if word.endswith(("sion", "tion")) else _RESIDUAL, 2)
    if word.endswith("e") and _compute_measure(word[:-1]) > _has_short_ending(word[:-1]):
        word = word[:-1]
    return word[:-1] if word.endswith("ll") and _compute_measure(word) > 1 else word


def _strip_plural(word: str) -> str:
    if word.endswith("sses") or (word.endswith("ies") and len(word) != 4):
        return word[:-2]
    return word if word.endswith("ss") else word.removesuffix("s")


def _strip_tense(word: str) -> str:
    if word.endswith("ied"):
        return word[:-1] if len(word) == 4 else word[:-2]
    if word.endswith("eed"):
        return word[:-1] if _compute_measure(word[:-3]) else word
    base = word[:-2] if word.endswith("ed") else word.removesuffix("ing")
    if base == word or "v" not in (letter_classes := _classify_letters(base)):
        return word
    if base.endswith(("at", "bl", "iz")):
        return base + "e"
    if base[-1] == base[-2:-1] and letter_classes[-1] == "c":
        return base if base[-1] in "lsz" else base[:-1]
    return base + "e" if _compute_measure(base) == 1 and _has_short_ending(base) else base


def _replace_suffix(word: str, suffixes: dict[str, str], min_measure: int) -> str:
    """Replace the longest suffix in `suffixes` if the rest has at least `min_measure`."""
    for size in range(min(7, len(word)), 1, -1):
        if (suffix := word[-size:]) in suffixes:
            return (
                word[:-size] + suffixes[suffix]
                if _compute_measure(word[:-size]) >= min_measure
                else word
            )
    return word


def _classify_letters(word: str) -> str:
    """Return `c` for each consonant and `v` for each vowel. After a consonant, y is a vowel."""
    kinds = ["v"]
    for letter in word:
        kinds.append("v" if letter in "aeiou" or (letter == "y" and kinds[-1] == "c") else "c")
    return "".join(kinds[1:])


def _compute_measure(word: str) -> int:
    """Return Porter's measure m: the number of vowel-consonant sequences."""
    return _classify_letters(word).count("vc")


def _has_short_ending(word: str) -> bool:
    letter_classes = _classify_letters(word)
    return letter_classes == "vc" or (letter_classes.endswith("cvc") and word[-1] not in "wxy")
