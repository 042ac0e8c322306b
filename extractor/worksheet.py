"""What the cells of the worksheet import. Only `__all__` is public."""

from extractor.lab.handout.checks import NotYet, check
from extractor.lab.handout.course import Course
from extractor.lab.handout.practice import practice

__all__ = ["Course", "NotYet", "check", "practice"]
