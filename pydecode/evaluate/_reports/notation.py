"""The many ways to write a number, in LaTeX, Markdown, Unicode or words, brought to a few."""

import re
import unicodedata
from collections.abc import Callable

# Units that may follow a number with no space, or that are too short to be told from variables.
UNITS = (
    "[kcmdn]m|[kmµμ]g|[mcd][lL]|[kMGT]i?B|k?Hz|k?Wh?|mph|kph|kmh|ft|in|yd|mi|lbs?|oz|gal|sq|cc"
    "|hrs?|mins?|secs?|ms|yrs?|[ap]m|[AP]M|[ap]\\.m|st|nd|rd|ths?|deg|k?cal|USD|EUR|Ω"
)
SYMBOLS = "pJNVW"  # pence, joules and so on, which a formula has as variables
_SUPERSCRIPTS = re.compile("[⁰¹²³⁴-⁹⁺⁻]+")
_SUBSCRIPTS = re.compile("[₀-₉]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_CHARACTERS = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-",
        "\N{HYPHEN}": "-",
        "\N{FRACTION SLASH}": "/",
        "\N{DIVISION SLASH}": "/",
        "\N{MULTIPLICATION SIGN}": "\\times ",
        "\N{MIDDLE DOT}": "\\times ",
        "\N{DOT OPERATOR}": "\\times ",
        "\N{RIGHT SINGLE QUOTATION MARK}": "'",
        "\N{ARABIC DECIMAL SEPARATOR}": ".",
        "\N{ARABIC THOUSANDS SEPARATOR}": ",",
    }
)
_GROUPED = r"""(?x) (?<![\d.]) (?<!\d,) (?:
        [1-9]\d{0,2} (?: ,\d{3} )+ (?!,\d)
        | [1-9]\d? (?: ,\d\d )+ ,\d{3} (?!,\d)  # lakhs and crores
        | [1-9]\d{0,2} (?: \.\d{3} ){2,} (?!\.\d)
        | [1-9]\d{0,2} \.\d{3} (?=,\d\d?(?!\d))
        | (?<![/^_]) [1-9]\d{0,2} (?: [ ']\d{3} | _\d{3} )+ (?!/)
    ) (?!\d) (?: ,(?P<decimals> \d\d? ) (?![.,]?\d) )?"""
_DECIMAL_COMMA = re.compile(r"(?<![\d.(\[{])(?<!\d,)(\d+),(\d+)(?![.,]?\d|[)\]])")


def _unwrapped(command: re.Match[str]) -> str:
    """Keep a short unit, such as the m of 5 m, from being read as a variable."""
    content = command[1]
    if re.fullmatch(r"\s*(?!(?:i|e|or|to|pi)\b)[a-zA-Z]{1,2}(?:/[a-z]+)?(?:\^\d)?\s*", content):
        return " units"
    return f" {content} " if re.search("[a-zA-Z]", content) else content


def _ungrouped(number: re.Match[str]) -> str:
    around = number.string[max(number.start() - 1, 0) : number.end() + 1]
    if re.fullmatch(r"[(\[]\d+,[1-9]\d+[)\]]", around):
        return number[0]  # a point or an interval
    if decimals := number["decimals"]:
        return re.sub(r"\D", "", number[0][: -len(decimals)]) + f".{decimals}"
    return re.sub(r"\D", "", number[0])


_REWRITES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    # GSM8K's notes for a calculator, and HTML.
    (r"<<[^<>\n]*>>|</?[a-z]+>", ""),
    # At the end of a formula, these are no exclamation and no unit. After a price, they are scales.
    (r"(?<=\d)!(?=\$|\\[)\]])", r"\\factorial"),
    (rf"(?<=\d)([mgshlL{SYMBOLS}])(?=\$|\\[)\]])", r"\\times \1"),
    (r"([$€£]\d[\d,.]*)[kK]\b(?! ?[$^_+*/=\\-])", r"\1 thousand"),
    (r"([$€£]\d[\d,.]*)M\b(?! ?[$^_+*/=\\-])", r"\1 million"),
    # LaTeX that only sets the type.
    (r"\\\\(?=[a-zA-Z]{2})", r"\\"),
    (r",\\!\s*", ","),
    (r"\{,\}\s?(?=\d{3}(?!\d))", ","),
    (r"\{[,.]\}", "."),
    (r"\\!|\\(?:left|right|displaystyle|[bB]igg?|bf|rm|[lL]arge)(?![a-zA-Z])", ""),
    (r"\\(?:text)?color\{\w+\}", ""),
    (r"\\\\|\\[,;: ()\[\]]|\\(?:q?quad|thinspace)|[~&`]", " "),
    (r"\^\s?(?:\\circ|\{\\circ\})|\\(?:text)?degree", "°"),
    (r"\\(?:text[a-z]*|mbox|mathrm|operatorname)\s?\{([^{}]*)\}", _unwrapped),
    (
        r"\\(?:mathbf|mathit|mathsf|boldsymbol|bm|underline|num)\s?\{((?:[^{}]|\{[^{}]*\})*)\}",
        r"\1",
    ),
    (r"\\(?:[dtcs]|nice)frac", r"\\frac"),
    (r"\{([\d. -]+)\\over([\d. -]+)\}", r"\\frac{\1}{\2}"),
    (r"\\cdot(?!s)", r"\\times"),
    (r"\\%", "%"),
    (r"(?<=\d)\^\{? *(st|nd|rd|th) *\}?|(?<=\d)\^\{ units\}", "th"),
    # Markdown's emphasis, which Python's power resembles.
    (r"(?<=\d)\*\*(?=-?\d)|(?<=\d) \*\* (?=-?\d)", "^"),
    (r"\*\*|__", ""),
    (r"(?<![\w)}])([*_])([^\s*_]+)\1(?!\w)", r"\2"),
    (r"[ \t]+", " "),
    (_GROUPED, _ungrouped),
    (r"\b(?:[A-Z]{1,3}(?=\\?\$\d)|(?:R[Mp]|Rs\.?|USD|EUR|GBP|INR|CHF|JPY|CNY|RMB)(?=\d))", ""),
    (r"\\?[$€£¥₹₩₽¢]|\\(?:euro|pounds)\b", ""),
    # What belongs to a unit.
    (rf"(?<=[\d /])({UNITS}|units?|inch(?:es)?|feet|met(?:er|re)s?|miles?) ?\^\{{?-?\d\}}?", r"\1"),
    (r"(?<=\d)(?: m| ?[ck]m)[23]\b", " units"),
    (r"(?<=\d )(m(?:/s)?)\^\{?[23]\}?(?! ?[-+*=])", r"\1"),
    (r"(?<=\d):00(?= ?[apAP]\.?[mM]\b)", ""),
    (r"(?<![\d.])(\d+) dollars?,? and (\d\d) cents\b", r"\1.\2"),
    (r"(?<=\d) and a half\b", " 1/2"),
    (r"(?<=\d) ?(?:percent|per cent)\b", "%"),
    (r"\b(?:[nN]egative|(?<=is )minus|^[mM]inus) (?=\d)", "-"),
]
_COMPILED = [(re.compile(pattern), replacement) for pattern, replacement in _REWRITES]


def simplified(text: str, *, decimal_comma: bool = False) -> str:
    """Return the text without markup, currency signs, or separators of thousands.

    With `decimal_comma`, 3,5 is a number. Without, it is a list.
    """
    text = ascii_notation(text)
    for pattern, replacement in _COMPILED:
        text = pattern.sub(replacement, text)
    return _DECIMAL_COMMA.sub(r"\1.\2", text) if decimal_comma else text


def ascii_notation(text: str) -> str:
    """Return the text with Unicode's powers, fractions and signs as LaTeX has them."""
    if text.isascii():
        return text
    text = _SUPERSCRIPTS.sub(r"^{\g<0>}", text)
    text = _SUBSCRIPTS.sub(r"_{\g<0>}", text)
    text = _VULGAR_FRACTION.sub(_as_frac, text)
    return unicodedata.normalize("NFKC", text).translate(_CHARACTERS)


def _as_frac(fraction: re.Match[str]) -> str:
    top, bottom = unicodedata.normalize("NFKC", fraction[0]).split("\N{FRACTION SLASH}")
    return f"\\frac{{{top}}}{{{bottom}}}"


_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen"
_SMALL += " fifteen sixteen seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_PARTS = "third fourth fifth sixth seventh eighth ninth tenth"
_VALUES = {word: value for value, word in enumerate(_SMALL.split())}
_VALUES |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
_DIVISORS = {"half": 2} | {word: value for value, word in enumerate(_PARTS.split(), 3)}
SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_ANY_VALUE, _ANY_SCALE = "|".join(_VALUES), "|".join(SCALES)
_IN_WORDS = re.compile(
    rf"""\b (?P<whole> (?:{_ANY_VALUE}) \b (?:
            [ -] (?:{_ANY_SCALE}) (?: ,?\ and (?=\ (?:{_ANY_VALUE})\b) )? \b
            | [ -] (?:{_ANY_VALUE}) \b ){{0,30}} )
        (?: \ point (?P<decimals> (?: \ (?:{_ANY_VALUE}) \b )+ )
            | [ -] (?P<part> {"|".join(_DIVISORS)} | (?<=-)quarter ) s? \b )?""",
    re.VERBOSE | re.IGNORECASE,
)


def with_digits(text: str) -> str:
    """Return the text with digits for English numerals. A lone "one" is often none, and stays."""
    return _IN_WORDS.sub(_in_digits, text)


def _in_digits(numeral: re.Match[str]) -> str:
    if numeral[0].lower() == "one":
        around = numeral.string[max(numeral.start() - 9, 0) : numeral.end() + 12]
        is_number = re.search(r"(?i)(?:\A|\bis|:)\W*one(?:\W*\Z| and a half)", around)
        return "1" if is_number else numeral[0]
    total = group = 0
    for word in re.findall("[a-z]+", numeral["whole"].lower()):
        if word == "hundred":
            group *= 100
        elif word in SCALES:
            total, group = total + group * SCALES[word], 0
        elif word in _VALUES:
            follows_tens = group % 100 >= 20 and group % 10 == 0 and _VALUES[word] < 10
            if group % 100 and not follows_tens:  # "one two three" is no numeral
                return numeral[0]
            group += _VALUES[word]
    digits = str(total + group)
    if numeral["decimals"]:
        return f"{digits}." + "".join(str(_VALUES[w]) for w in numeral["decimals"].lower().split())
    if numeral["part"]:
        return f"{digits}/{_DIVISORS.get(numeral['part'].lower(), 4)}"
    return digits
