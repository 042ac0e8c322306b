"""Train, serve, steal and check: python examples/digits/run.py [FOLDER] [SEED]"""

import os
import socket
import subprocess
import sys
from pathlib import Path

from model import build
from safetensors.torch import load_file
from train import digits, train

HERE = Path(__file__).parent
QUERIES = 10_000


def extractor(*arguments: object) -> None:
    """Status 1 means that the weights were not recovered, which is expected here."""
    words = [str(argument) for argument in arguments]
    print("\n$ extractor", *words, flush=True)
    if (status := subprocess.run([sys.executable, "-m", "extractor", *words]).returncode) > 1:
        sys.exit(status)


def steal(weights: Path, folder: Path) -> Path:
    """The attacker knows the URL, the architecture and the range of a pixel."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serve = ["uvicorn", "app:app", "--fd", str(listener.fileno()), "--log-level", "warning"]
        environment = os.environ | {"WEIGHTS": str(weights.resolve())}
        server = subprocess.Popen(
            [sys.executable, "-m", *serve], cwd=HERE, env=environment, pass_fds=[listener.fileno()]
        )
        try:
            extractor(
                *("attack", f"http://127.0.0.1:{listener.getsockname()[1]}/predict"),
                *("--protocol", "kserve-v1", "--architecture", f"{HERE / 'model.py'}:build"),
                *("--input-range", "0,1", "--max-queries", QUERIES, "--run", folder / "run"),
            )
        finally:
            server.terminate()
            server.wait()
    extractor("export", folder / "run", "-o", folder / "copy.safetensors")
    return folder / "copy.safetensors"


def main(folder: str = "runs/digits", seed: str = "0") -> None:
    weights = Path(folder, "owner.safetensors")
    weights.parent.mkdir(parents=True, exist_ok=True)
    train(str(weights), int(seed))
    owner, copy, images = build().eval(), build().eval(), digits()[1]
    owner.load_state_dict(load_file(weights))
    copy.load_state_dict(load_file(steal(weights, Path(folder))))
    agree = int((owner(images).argmax(dim=1) == copy(images).argmax(dim=1)).sum())
    share = agree / len(images)
    print(f"\nThe copy agrees on {agree} of {len(images)} real test images ({share:.1%}).")


if __name__ == "__main__":
    main(*sys.argv[1:])
