"""English numerals, such as "two hundred and five", as digits."""

import re

_BELOW_TWENTY = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_ORDINALS = "third fourth fifth sixth seventh eighth ninth tenth"
_VALUES = {word: value for value, word in enumerate(_BELOW_TWENTY.split())}
_VALUES |= {word: 10 * tens for tens, word in enumerate(_TENS.split(), 2)}
_DENOMINATORS = {"half": 2} | {word: value for value, word in enumerate(_ORDINALS.split(), 3)}
SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}

_ANY_VALUE = "|".join(_VALUES)
_ANY_SCALE = "|".join(SCALES)
_ANY_DENOMINATOR = "|".join(_DENOMINATORS)
_NUMERAL = re.compile(
    rf"""\b (?P<whole>
        (?:{_ANY_VALUE}) \b  # two
        (?: [ -] (?:{_ANY_SCALE}) (?: ,?\ and (?=\ (?:{_ANY_VALUE})\b) )? \b  # hundred and
            | [ -] (?:{_ANY_VALUE}) \b  # five
        ){{0,30}}
    )
    (?: \ point (?P<decimals> (?: \ (?:{_ANY_VALUE}) \b )+ )  # point two five
        # thirds. Without a hyphen, quarters are coins.
        | [ -] (?P<denominator> {_ANY_DENOMINATOR} | (?<=-)quarter ) s? \b
    )?""",
    re.VERBOSE | re.IGNORECASE,
)
# "It is one." and "Answer: one and a half", but not "one of them".
_ONE_AS_A_NUMBER = re.compile(r"(?:\A|\bis|:)\W*one(?:\W*\Z| and a half)", re.IGNORECASE)


def with_digits(text: str) -> str:
    """Return the text with digits for English numerals. A lone "one" is often none, and stays."""
    return _NUMERAL.sub(_in_digits, text)


def _in_digits(numeral: re.Match[str]) -> str:
    if numeral[0].lower() == "one":
        around = numeral.string[max(numeral.start() - 9, 0) : numeral.end() + 12]
        return "1" if _ONE_AS_A_NUMBER.search(around) else numeral[0]
    whole = _integer_of(re.findall("[a-z]+", numeral["whole"].lower()))
    if whole is None:
        return numeral[0]
    if numeral["decimals"]:
        decimals = "".join(str(_VALUES[word]) for word in numeral["decimals"].lower().split())
        return f"{whole}.{decimals}"
    if numeral["denominator"]:
        denominator = _DENOMINATORS.get(numeral["denominator"].lower(), 4)  # else "quarter"
        return f"{whole}/{denominator}"
    return str(whole)


def _integer_of(words: list[str]) -> int | None:
    """Add up a numeral's words. Return None for those that only count, like "one two three"."""
    total = 0
    group = 0  # what has come since the last "thousand", "million" and so on
    for word in words:
        if word == "hundred":
            group *= 100
        elif word in SCALES:
            total += group * SCALES[word]
            group = 0
        elif word in _VALUES:
            last_two_digits = group % 100
            is_unit_after_tens = last_two_digits >= 20 and group % 10 == 0 and _VALUES[word] < 10
            if last_two_digits != 0 and not is_unit_after_tens:
                return None
            group += _VALUES[word]
    return total + group
