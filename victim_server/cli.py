"""The `victim-server` command. Commands import what they need, so that `--help` is quick."""

import json
import logging
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from attention_core.errors import InputError
from attention_core.io.console import new_app, note, printable, run_command
from attention_core.io.flags import Group, with_flags
from attention_core.options import DefenceOptions, InputOptions
from victim_server import options
from victim_server.classroom.naming import Naming
from victim_server.options import ShapeOptions

if TYPE_CHECKING:
    from socket import socket

    from attention_core.data.endpoint_info import EndpointInfo
    from attention_core.models.protocol import AnyModel

_SHAPE: ShapeOptions = {"dim": 8, "heads": 4}
_SERVED = {"precision": "digits:180", "max_length": 256}
_CLASS_QUOTA = 20_000
_NOT_IN_A_CLASS = ("top_k", "mark", "alarm", "client_quota", "policy", "defences")

app = new_app("Make, import and serve attention models that keep their weights secret.")


@app.command()
@with_flags
def new(
    output: options.Output,
    shape: Annotated[ShapeOptions, Group("Random model", defaults=_SHAPE)],
    architecture: options.Architecture = None,
) -> None:
    """Write a random model file."""
    from attention_core.models.architecture import Architecture
    from attention_core.models.random import random_layer, random_model

    if architecture is None:
        _save(random_model(**_SHAPE | shape), output)
    elif shape.items() - _SHAPE.items() - {("seed", shape.get("seed"))}:
        raise InputError("--architecture gives the whole shape: drop the other flags for it")
    else:
        _save(random_layer(Architecture.of(architecture), shape.get("seed")), output)


@app.command("architecture")
def architecture_(model_file: Annotated[Path, typer.Argument(help="A model file.")]) -> None:
    """Print the architecture of a model of the kind `layer`, which holds no weights."""
    from attention_core.models.files import load_model
    from attention_core.models.layer import LayerModel

    model = load_model(model_file)
    if not isinstance(model, LayerModel):
        raise InputError(f"{model_file} is of the kind {model.kind}; only a layer has this file")
    print(json.dumps(model.described(), indent=2))


@app.command("import")
def import_(
    source: Annotated[
        str, typer.Argument(help="A safetensors file, a model's folder or a Hugging Face name.")
    ],
    output: options.Output,
    heads: Annotated[
        int | None, typer.Option(metavar="H", help="The number of heads. Default: config.json's.")
    ] = None,
    layer: Annotated[
        str | None,
        typer.Option(metavar="PREFIX", help="Which block, as in encoder.layer.0, h.0 or just 0."),
    ] = None,
    readout: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The tensor, linear layer or output coordinate that gives the answer. "
            "Default: the one named readout, or else coordinate 0.",
        ),
    ] = None,
    part: Annotated[
        str,
        typer.Option(
            metavar="P",
            help="readout: one number from the attention block. attention: all its outputs. "
            "layer: with its norms and feed-forward part. model: all the layers.",
        ),
    ] = "readout",
    architecture: options.Architecture = None,
) -> None:
    """Turn a PyTorch, BERT, GPT-2 or Llama model, or a part of one, into a model file."""
    from victim_server.importing import import_block

    if output.resolve() == Path(source).expanduser().resolve():
        raise InputError(f"{output} is the file being imported: choose another name for -o")
    imported = import_block(source, heads, layer, readout, part, architecture)
    print(printable(imported.summary))
    _save(imported.model, output)


@app.command()
@with_flags
def serve(
    defences: Annotated[DefenceOptions, Group("Defences", defaults=_SERVED)],
    inputs: Annotated[InputOptions, Group("Inputs")],
    shape: Annotated[
        ShapeOptions, Group("Random model", only=("dim", "heads", "seed"), defaults=_SHAPE)
    ],
    model_file: Annotated[
        Path | None,
        typer.Argument(help="A model file, .onnx or FILE.py:FUNCTION. Default: a random model."),
    ] = None,
    host: options.Host = "127.0.0.1",
    port: options.Port = 8000,
    state: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the key, the quotas and the log here.")
    ] = None,
    stop_with_stdin: options.StopWithStdin = False,
) -> None:
    """Answer queries about a model over HTTP."""
    from attention_core.models.random import random_model
    from victim_server.server.app import create_app
    from victim_server.server.serving import listen
    from victim_server.server.victim import Victim

    if model_file and shape:
        raise InputError("--dim, --heads and --seed make a random model: drop them or the file")
    logging.basicConfig(format="%(message)s")  # the detector reports there
    model = model_file or random_model(**_SHAPE | shape)
    victim = Victim(model, state=state, **defences, **inputs)
    if victim._evidence and not state:
        raise InputError("--mark needs --state DIR, or its key and log end with this process")
    with listen(host, port) as listener:
        note(f"Defences: {victim._chain.policy}")
        _run(create_app(victim), victim.describe(), listener, stop_with_stdin)


@app.command("class")
@with_flags
def class_(
    roster_file: Annotated[
        Path, typer.Argument(help="A CSV file with a column id, username, email or name.")
    ],
    defences: Annotated[
        DefenceOptions,
        Group(
            "Defences, for each student",
            without=_NOT_IN_A_CLASS,
            defaults=_SERVED | {"quota": _CLASS_QUOTA},
        ),
    ],
    shape: Annotated[ShapeOptions, Group("Random model", without=("seed",), defaults=_SHAPE)],
    folder: Annotated[
        Path, typer.Option("--dir", help="Where the keys, the models and the ledger are kept.")
    ] = Path("class"),
    host: options.Host = "127.0.0.1",
    port: options.Port = 8000,
    levels: Annotated[
        str | None,
        typer.Option(metavar="standard|FILE", help="Several victims for each student."),
    ] = None,
    tries: Annotated[
        int | None,
        typer.Option(min=0, max=100, metavar="N", help="Hand-ins, without levels. Default: 5."),
    ] = None,
    show: Annotated[
        Naming, typer.Option(case_sensitive=False, help="What the scoreboard calls students.")
    ] = Naming.ALIASES,
    stop_with_stdin: options.StopWithStdin = False,
) -> None:
    """Serve a class: each student gets a key, a secret model and a quota."""
    from victim_server.classroom.levels import Level, read_levels
    from victim_server.classroom.roster import read_roster
    from victim_server.classroom.server import KEYS_FILE, open_classroom
    from victim_server.server.serving import listen, url_of

    roster = read_roster(roster_file)
    if roster_file.resolve() == (folder / KEYS_FILE).resolve():
        raise InputError(f"{roster_file} is rewritten at each start: keep the roster elsewhere")
    if (quota := defences.get("quota") or 0) < 0:
        raise InputError(f"quota must be a whole number from 0 up, not {quota}")
    given: dict[str, Any] = {**defences, **shape} | ({} if tries is None else {"tries": tries})
    plain, named = Level(name="", **{**_SHAPE, **given}), read_levels(levels) if levels else ()
    with (
        listen(host, port) as listener,
        open_classroom(folder, roster, plain, named, show) as room,
    ):
        note(f"Students: {len(roster)} ({len(room.joined)} new). Keys: {folder / KEYS_FILE}")
        if room.left:
            note(f"No longer on the roster, so their keys are refused: {', '.join(room.left)}")
        if names := [level.name for level in room.levels if level.name]:
            note(f"Levels, each under /levels/NAME: {', '.join(names)}")
        if given and room.levels[0].name:
            note(f"Warning: levels have their own settings. Unused: {', '.join(given)}")
        if show != Naming.NOBODY:
            note(f"Scoreboard: {url_of(listener)}/scoreboard")
        _run(room.app, room.settings, listener, stop_with_stdin)


def _save(model: "AnyModel", output: Path) -> None:
    from attention_core.models.files import save_model

    save_model(model, output)
    kind = f"{model.kind} with biases" if getattr(model, "has_bias", False) else model.kind
    kind = f"{model.layers} layers" if model.layers > 1 else kind
    print(printable(f"Wrote {output}: {kind}, d = {model.dim}, H = {model.heads}"))


def _run(asgi: Any, info: "EndpointInfo", listener: "socket", stop_with_stdin: bool) -> None:
    from victim_server.server.serving import url_of, uvicorn_server

    server = uvicorn_server(asgi)

    def stop_at_end_of_input() -> None:
        while os.read(sys.stdin.fileno(), 1024):
            pass
        server.should_exit = True

    # uvicorn raises the signal again once it has stopped. By default that would skip clean-up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(f"Serving d = {info.dim} at {info.precision} on {url_of(listener)}", flush=True)
    note("Try it at /docs. Ctrl-C stops it.")
    if stop_with_stdin:
        threading.Thread(target=stop_at_end_of_input, daemon=True).start()
    with suppress(KeyboardInterrupt):  # the usual way to stop, not a failure
        server.run(sockets=[listener])


def main() -> None:
    run_command(lambda: app(prog_name="victim-server"))
