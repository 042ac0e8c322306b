"""A program written against a release keeps working: the surface may grow, and never shrink."""

import inspect
import json
from importlib import import_module
from pathlib import Path

import pytest

import extractor
from tests.support.public_surface import PACKAGES, surface

RELEASED = json.loads((Path(__file__).parent / "fixtures/released_surface.json").read_text())
NOW = surface()
RELEASED_SETTINGS = (
    *("heads", "max_heads", "rank", "bias", "transformer", "seed", "max_queries", "tolerance"),
    *("direct", "probe_scale", "weight_bound", "dim", "precision", "max_length", "max_norm"),
    *("input_precision", "compute", "noise"),
)


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_released_name_takes_the_same_arguments_and_keeps_its_members(name):
    before, now = RELEASED["names"][name], NOW["names"][name]
    assert set(before["members"]) <= set(now["members"])
    positional = [p for p in before["parameters"] if p[1]]
    assert now["parameters"][: len(positional)] == positional
    assert all(p in now["parameters"] for p in before["parameters"])
    assert all(p in before["parameters"] for p in now["parameters"] if p[2] == "required")


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_released_command_keeps_its_arguments_and_flags(command):
    before, now = RELEASED["commands"][command], NOW["commands"][command]
    required = zip(before["arguments"], now["arguments"], strict=True)
    assert all(was or not is_now for was, is_now in required)
    assert before["flags"].items() <= now["flags"].items()
    assert all(now["flags"][flag] != "required" for flag in now["flags"].keys() - before["flags"])


def test_the_released_routes_remain():
    assert set(RELEASED["routes"]) <= set(NOW["routes"])


@pytest.mark.parametrize("function", [extractor.attack, extractor.plan])
def test_the_released_settings_are_taken(function):
    inspect.signature(function).bind("url", "run", **dict.fromkeys(RELEASED_SETTINGS))


@pytest.mark.parametrize("package", list(map(import_module, PACKAGES)))
def test_dir_lists_the_public_names(package):
    assert set(package.__all__) <= set(dir(package))
