import dataclasses

import pytest

from optim import SWITCHES, Options


def test_every_combination_survives_a_round_trip_through_text():
    combinations = Options.combinations()
    assert len(set(combinations)) == 32
    assert [Options.parse(str(options)) for options in combinations] == combinations


def test_parsing_forgives_case_spacing_and_order():
    assert Options.parse(" Fusion, FP8 ,") == Options(fp8=True, fusion=True)
    assert Options.parse("all").names == list(SWITCHES)


@pytest.mark.parametrize("text", ["fp4", "all,fp8", "none,aoti"])
def test_an_unknown_or_contradictory_switch_is_refused(text):
    with pytest.raises(ValueError, match="Unknown switch"):
        Options.parse(text)


def test_options_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Options().fp8 = True


def test_int8_takes_the_place_of_fp8_and_is_no_part_of_all():
    five = Options.parse("aoti,int8,fusion,steady_graph,predictor_graph")
    assert (five.int8, five.fp8, Options.parse(str(five))) == (True, False, five)
    assert not Options.parse("all").int8
    for both in ("fp8,int8", "all,int8"):
        with pytest.raises(ValueError, match=r"fp8.* int8"):
            Options.parse(both)


def test_fp8_attention_is_no_part_of_all_and_can_be_added_to_it():
    six = Options.parse("fp8_attention, all")
    assert (six.names, str(six)) == ([*SWITCHES, "fp8_attention"], "all,fp8_attention")
    assert not Options.parse("all").fp8_attention
