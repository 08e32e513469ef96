"""The many ways to write a number, in LaTeX, Markdown or Unicode, brought to a few."""

import re
import unicodedata

from pydecode.evaluate._reports.rewrites import remove, replace, rewritten

# Units that may follow a number with no space, or that are too short to be told from variables.
UNITS = (
    "[kcmdn]m|[kmµμ]g|[mcd][lL]|[kMGT]i?B|k?Hz|k?Wh?|mph|kph|kmh|ft|in|yd|mi|lbs?|oz|gal|sq|cc"
    "|hrs?|mins?|secs?|ms|yrs?|[ap]m|[AP]M|[ap]\\.m|st|nd|rd|ths?|deg|k?cal|USD|EUR|Ω"
)
UNIT_LETTERS = "pJNVW"  # pence, joules and so on, which in a formula are variables
# The names that a formula spells with letters, and that are therefore no words.
FUNCTIONS = "sqrt|cbrt|a?(?:rc)?(?:sin|cos|tan)h?|cot|csc|log|ln|exp|pi"

_SUPERSCRIPTS = re.compile("[⁰¹²³⁴-⁹⁺⁻]+")
_SUBSCRIPTS = re.compile("[₀-₉]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_ASCII_SIGNS = str.maketrans(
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
_GROUPED_DIGITS = r"""(?x) (?<![\d.]) (?<!\d,) (?:
        [1-9]\d{0,2} (?: ,\d{3} )+ (?!,\d)  # 1,234,567
        | [1-9]\d? (?: ,\d\d )+ ,\d{3} (?!,\d)  # 12,34,567: lakhs and crores
        | [1-9]\d{0,2} (?: \.\d{3} ){2,} (?!\.\d)  # 1.234.567
        | [1-9]\d{0,2} \.\d{3} (?=,\d\d?(?!\d))  # 1.234, only before a decimal comma
        | (?<![/^_]) [1-9]\d{0,2} (?: [ ']\d{3} | _\d{3} )+ (?!/)  # 1 234, 1'234, 1_234
    ) (?!\d)
    (?: ,(?P<decimals> \d\d? ) (?![.,]?\d) )?  # the ,56 of 1.234,56"""
# 3,5, but not within the list 3,5,7 or the point (3,5).
_DECIMAL_COMMA = re.compile(r"(?<![\d.(\[{])(?<!\d,)(\d+),(\d+)(?![.,]?\d|[)\]])")
# m, km/h or m^2, but not the constants i, e and pi, or a word that joins two values.
_SHORT_UNIT = r"\s*(?!(?:i|e|or|to|pi)\b)[a-zA-Z]{1,2}(?:/[a-z]+)?(?:\^\d)?\s*"
_AT_END_OF_MATH = r"(?=\$|\\[)\]])"  # before $, \) or \]
_NO_OPERATOR_NEXT = r"(?! ?[$^_+*/=\\-])"
_PRICE = r"[$€£]\d[\d,.]*"
_BRACED_CONTENT = r"(?:[^{}]|\{[^{}]*\})*"  # with one more level of braces
_CURRENCY_CODE = r"(?:R[Mp]|Rs\.?|USD|EUR|GBP|INR|CHF|JPY|CNY|RMB)"
_UNIT_OF_SIZE = rf"{UNITS}|units?|inch(?:es)?|feet|met(?:er|re)s?|miles?"


def _without_text_command(command: re.Match[str]) -> str:
    """Unwrap LaTeX's text. A short unit becomes "units", or the m of 5 m would be a variable."""
    content = command[1]
    if re.fullmatch(_SHORT_UNIT, content):
        return " units"
    return f" {content} " if re.search("[a-zA-Z]", content) else content


def _without_separators(number: re.Match[str]) -> str:
    """Turn a match of `_GROUPED_DIGITS` into plain digits, with a point before its decimals."""
    around = number.string[max(number.start() - 1, 0) : number.end() + 1]
    if re.fullmatch(r"[(\[]\d+,[1-9]\d+[)\]]", around):
        return number[0]  # a point or an interval, like (1,200)
    decimals = number["decimals"]
    if decimals is None:
        return re.sub(r"\D", "", number[0])
    whole = re.sub(r"\D", "", number[0].removesuffix(decimals))
    return f"{whole}.{decimals}"


_ANNOTATIONS = [
    remove(r"<<[^<>\n]*>>|</?[a-z]+>"),  # GSM8K's <<2*3=6>>, and HTML's <b>
]
# These need the dollar signs, which later rules remove.
_SUFFIXES = [
    # $5!$ is no exclamation, and $5m$ has no unit.
    replace(rf"(?<=\d)!{_AT_END_OF_MATH}", r"\\factorial"),
    replace(rf"(?<=\d)([mgshlL{UNIT_LETTERS}]){_AT_END_OF_MATH}", r"\\times \1"),
    # After a price, as in $5k or $5M, the letter is a scale.
    replace(rf"({_PRICE})[kK]\b{_NO_OPERATOR_NEXT}", r"\1 thousand"),
    replace(rf"({_PRICE})M\b{_NO_OPERATOR_NEXT}", r"\1 million"),
]
_LATEX = [
    replace(r"\\\\(?=[a-zA-Z]{2})", r"\\"),  # \\frac, escaped once too often
    replace(r",\\!\s*", ","),  # 1,\!000
    replace(r"\{,\}\s?(?=\d{3}(?!\d))", ","),  # 1{,}000
    replace(r"\{[,.]\}", "."),  # 0{,}5
    # Sizes, fonts and colours.
    remove(r"\\!|\\(?:left|right|displaystyle|[bB]igg?|bf|rm|[lL]arge)(?![a-zA-Z])"),
    remove(r"\\(?:text)?color\{\w+\}"),
    # Line breaks, spaces, the delimiters \( \) \[ \], alignment, and Markdown's backticks.
    replace(r"\\\\|\\[,;: ()\[\]]|\\(?:q?quad|thinspace)|[~&`]", " "),
    replace(r"\^\s?(?:\\circ|\{\\circ\})|\\(?:text)?degree", "°"),
    replace(r"\\(?:text[a-z]*|mbox|mathrm|operatorname)\s?\{([^{}]*)\}", _without_text_command),
    # \mathbf{18} is 18.
    replace(
        rf"\\(?:mathbf|mathit|mathsf|boldsymbol|bm|underline|num)\s?\{{({_BRACED_CONTENT})\}}",
        r"\1",
    ),
    replace(r"\\(?:[dtcs]|nice)frac", r"\\frac"),
    replace(r"\{([\d. -]+)\\over([\d. -]+)\}", r"\\frac{\1}{\2}"),  # {1 \over 2}
    replace(r"\\cdot(?!s)", r"\\times"),
    replace(r"\\%", "%"),
    # 5^{th} is no power. By now, 5^{\text{th}} has become 5^{ units}.
    replace(r"(?<=\d)\^\{? *(st|nd|rd|th) *\}?|(?<=\d)\^\{ units\}", "th"),
]
_MARKDOWN = [
    replace(r"(?<=\d)\*\*(?=-?\d)|(?<=\d) \*\* (?=-?\d)", "^"),  # Python's 2**3 is not bold
    remove(r"\*\*|__"),
    replace(r"(?<![\w)}])([*_])([^\s*_]+)\1(?!\w)", r"\2"),  # *18* and _18_
    replace(r"[ \t]+", " "),
]
_AMOUNTS = [
    replace(_GROUPED_DIGITS, _without_separators),
    remove(rf"\b(?:[A-Z]{{1,3}}(?=\\?\$\d)|{_CURRENCY_CODE}(?=\d))"),  # the US of US$5, Rs.5
    remove(r"\\?[$€£¥₹₩₽¢]|\\(?:euro|pounds)\b"),
]
# Digits that belong to a unit, and are no number.
_DIGITS_OF_UNITS = [
    replace(rf"(?<=[\d /])({_UNIT_OF_SIZE}) ?\^\{{?-?\d\}}?", r"\1"),  # 5 cm^2
    replace(r"(?<=\d)(?: m| ?[ck]m)[23]\b", " units"),  # 5 m2
    replace(r"(?<=\d )(m(?:/s)?)\^\{?[23]\}?(?! ?[-+*=])", r"\1"),  # 5 m/s^2, but not 5 m^2 + 1
    remove(r"(?<=\d):00(?= ?[apAP]\.?[mM]\b)"),  # 5:00 pm
]
_PHRASES = [
    replace(r"(?<![\d.])(\d+) dollars?,? and (\d\d) cents\b", r"\1.\2"),
    replace(r"(?<=\d) and a half\b", " 1/2"),
    replace(r"(?<=\d) ?(?:percent|per cent)\b", "%"),
    # "negative 5" and "is minus 5", but not "7 minus 5".
    replace(r"\b(?:[nN]egative|(?<=is )minus|^[mM]inus) (?=\d)", "-"),
]
_REWRITES = _ANNOTATIONS + _SUFFIXES + _LATEX + _MARKDOWN + _AMOUNTS + _DIGITS_OF_UNITS + _PHRASES


def simplified(text: str, *, decimal_comma: bool = False) -> str:
    """Return the text without markup, currency signs, or separators of thousands.

    With `decimal_comma`, 3,5 is a number. Without, it is a list.
    """
    text = rewritten(ascii_notation(text), _REWRITES)
    return _DECIMAL_COMMA.sub(r"\1.\2", text) if decimal_comma else text


def ascii_notation(text: str) -> str:
    """Return the text with Unicode's powers, fractions and signs as LaTeX has them."""
    if text.isascii():
        return text
    text = _SUPERSCRIPTS.sub(r"^{\g<0>}", text)
    text = _SUBSCRIPTS.sub(r"_{\g<0>}", text)
    text = _VULGAR_FRACTION.sub(_as_frac, text)
    return unicodedata.normalize("NFKC", text).translate(_ASCII_SIGNS)


def _as_frac(fraction: re.Match[str]) -> str:
    decomposed = unicodedata.normalize("NFKC", fraction[0])
    numerator, denominator = decomposed.split("\N{FRACTION SLASH}")
    return f"\\frac{{{numerator}}}{{{denominator}}}"
