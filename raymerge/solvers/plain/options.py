"""The options of a plain merge, which are all those of its merge rule."""

from typing import ClassVar

from raymerge.config.method import Method


class PlainOptions(Method):
    is_plain: ClassVar[bool] = True


OPTIONS = PlainOptions
