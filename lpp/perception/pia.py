"""The paper's Perception in Advance: one prompt asks for an estimate, and then the answer."""

from typing import ClassVar

from lpp.perception.po import PerceptionOnly
from lpp.settings import settings


@settings
class PerceptionInAdvance(PerceptionOnly):
    """To drive scheduling it generates the estimate's line alone. The answer is then generated from
    the user's own prompt, so that it is the same under every predictor."""

    request: ClassVar[str] = (
        "\n\nOn the first line, estimate how many {unit} your answer will have. "
        "Then, on a new line, give the answer."
    )
