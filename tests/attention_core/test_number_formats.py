import decimal
import re
from decimal import Decimal
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mpmath import mp

from attention_core import InputError, Numbers, Precision, Refusal
from attention_core.numbers.decimals import check_number

WIDE = decimal.Context(prec=400)
decimals = st.builds(
    lambda whole, exponent: Decimal(f"{whole}e{exponent}"),
    st.one_of(st.integers(-(10**40), 10**40), st.integers(-2000, 2000).map(lambda n: 5 * n)),
    st.integers(-45, 5),
)


def both_ways(precision, value):
    """The answer by exact rounding, which the array path must share."""
    precision = Precision.parse(precision)
    exact = precision.round_ratio(*value.as_integer_ratio())
    assert precision.render(precision.round_numbers(Numbers.of([value]))) == [exact]
    return exact


@pytest.mark.slow
@settings(max_examples=400)
@given(decimals, st.integers(1, 45))
def test_significant_digits_match_the_decimal_module(value, digits):
    assert Decimal(both_ways(f"digits:{digits}", value)) == decimal.Context(digits).plus(value)


@pytest.mark.slow
@settings(max_examples=400)
@given(decimals, st.integers(0, 45))
def test_fixed_decimals_match_the_decimal_module(value, places):
    expected = value.quantize(Decimal(f"1e-{places}"), context=WIDE)
    assert Decimal(both_ways(f"decimals:{places}", value)) == expected


@given(decimals)
def test_float64_matches_python(value):
    assert float(both_ways("float64", value)) == float(value)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("name", "dtype", "bits"),
    [
        ("float32", np.float32, np.uint32),
        ("float16", np.float16, np.uint16),
        ("bfloat16", ml_dtypes.bfloat16, np.uint16),
    ],
)
@given(data=st.data())
def test_narrow_floats_round_once_and_to_even(name, dtype, bits, data):
    largest = int(np.array(ml_dtypes.finfo(dtype).max, dtype).view(bits))
    code = data.draw(st.integers(0, largest - 1))
    low, high = (float(x) for x in np.array([code, code + 1], bits).view(dtype))
    tie = Decimal((low + high) / 2)
    nudge = WIDE.multiply(tie, Decimal("1e-30"))  # lost if the value passes through a double
    assert float(both_ways(name, tie)) == (high if code % 2 else low)
    assert float(both_ways(name, WIDE.add(tie, nudge))) == high
    assert float(both_ways(name, WIDE.subtract(nudge, tie))) == -low


def test_overflow_is_refused():
    assert both_ways("float16", Decimal("65519.9")) == "65504.0"
    with pytest.raises(Refusal, match="too large for float16"):
        both_ways("float16", Decimal(65520))


@pytest.mark.parametrize(("value", "label"), [("0.1", "0"), ("0.1" + "0" * 30 + "1", "1")])
def test_a_label_is_one_only_above_the_threshold(value, label):
    assert both_ways("label:0.1", Decimal(value)) == label


@pytest.mark.parametrize(
    ("written", "meant"),
    [("fp32", "float32"), (" BF16 ", "bfloat16"), ("Digits: 07", "digits:7"), ("half", "float16")],
)
def test_usual_spellings(written, meant):
    assert str(Precision.parse(written)) == meant


@pytest.mark.parametrize("text", ["digits:0", "digits:2001", "decimals:-1", "label:nan", "int8"])
def test_bad_precisions(text):
    with pytest.raises(InputError):
        Precision.parse(text)


@pytest.mark.parametrize(
    "text",
    ["nan", "inf", "1_000", "1/3", "0x10", "١", "1e999999999", "1e300", "", "1,2", "1\n", True],
)
def test_things_that_parsers_accept_are_not_numbers(text):
    with pytest.raises(InputError):
        Numbers.parse(["1", text])


@settings(max_examples=2000)
@given(st.one_of(st.text(max_size=12), st.text("0123456789+-.eE, _", max_size=12)))
def test_fuzzed_text_is_refused_or_read_exactly(text):
    try:
        numbers = Numbers.parse([text])
    except InputError:
        with pytest.raises(InputError):
            check_number(text)
    else:
        assert re.fullmatch("[-+.eE0-9 ]+", text)
        assert Fraction(numbers.decimals()[0]) == Fraction(check_number(text))


@given(st.lists(st.one_of(decimals, st.floats(-1e20, 1e20)), min_size=1, max_size=5))
def test_scaled_integers_are_exact(values):
    integers, places = Numbers.of(values).scaled_integers()
    assert [Fraction(int(n), 10**places) for n in integers] == [Fraction(str(x)) for x in values]


def test_short_numbers_reach_mpmath_at_its_working_precision():
    with mp.workdps(200):
        assert Numbers.of(["0.1"]).to_mpmath() == [mp.mpf(1) / 10]


def test_long_numbers_reach_mpmath_whole():
    text = "0." + "123456789" * 20
    back = Numbers.of(Numbers.of([text]).to_mpmath())
    assert abs(Fraction(back.decimals()[0]) - Fraction(text)) < Fraction(1, 10**190)
