"""What several of the importer's messages share."""

from attention_core.errors import excerpt

AUDIT_INSTEAD = (
    "Such a model can be audited as a whole with `extractor audit`, "
    "from an ONNX export or as FILE.py:FUNCTION"
)


def listed(names: list[str], shown: int = 4) -> str:
    text = ", ".join(excerpt(name.rstrip("."), 100) for name in names[:shown]) or "none"
    return text + (f" and {len(names) - shown} more" if len(names) > shown else "")
