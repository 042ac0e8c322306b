"""The owner's side: python examples/digits/audit.py [FOLDER]"""

import sys
from pathlib import Path

from model import build
from safetensors.torch import load_file
from train import digits, train

import extractor


def main(folder: str = "runs/digits") -> None:
    weights, reader = Path(folder, "owner.safetensors"), build()
    if not weights.exists():
        weights.parent.mkdir(parents=True, exist_ok=True)
        train(str(weights))
    reader.load_state_dict(load_file(weights))
    audit = extractor.audit(reader, Path(folder, "audit"), inputs=digits()[1])
    print(audit, f"\nReport: {Path(folder, 'audit/report.html')}")


if __name__ == "__main__":
    main(*sys.argv[1:])
