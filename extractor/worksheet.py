"""What the cells of the worksheet import. Only `__all__` is public."""

from extractor.lab.handout.checks import check
from extractor.lab.handout.course import Course
from extractor.lab.handout.errors import NotYet
from extractor.lab.handout.practice import practice
from extractor.lab.handout.service import Service

__all__ = ["Course", "NotYet", "Service", "check", "practice"]
