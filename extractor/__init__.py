"""Extract a model from an endpoint that you run or may test. Only `__all__` is public."""

from typing import TYPE_CHECKING

from attention_core.lazy import lazy_exports

if TYPE_CHECKING:
    from extractor.api import attack, collect, plan, recover
    from extractor.comparison import Comparison, compare
    from extractor.endpoints import CallableEndpoint
    from extractor.http import HttpEndpoint
    from extractor.results import Cost, Result

__all__ = [
    "CallableEndpoint",
    "Comparison",
    "Cost",
    "HttpEndpoint",
    "Result",
    "attack",
    "collect",
    "compare",
    "plan",
    "recover",
]

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "CallableEndpoint": "endpoints",
        "Comparison": "comparison",
        "Cost": "results",
        "HttpEndpoint": "http",
        "Result": "results",
        "attack": "api",
        "collect": "api",
        "compare": "comparison",
        "plan": "api",
        "recover": "api",
    },
)
