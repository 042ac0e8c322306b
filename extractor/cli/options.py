"""The flags of the `extractor` commands. None means not given: the defaults live in the library."""

from pathlib import Path
from typing import Annotated, Any

import typer

from attacks import methods
from attention_core.io.console import count, fraction

_MODEL = "What you know of the model"
_ATTACK = "Attack"
_COPY = "What counts as a working copy"
_ENDPOINT = "Supply or override what the endpoint states"
_CONNECTION = "Connection"
_SERVERS = "Other servers"


def _value(panel: str, metavar: str, text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel=panel, **more)


def _switch(panel: str | None, name: str, text: str) -> Any:
    return typer.Option(name, help=text, rich_help_panel=panel)


Url = Annotated[
    str,
    typer.Argument(
        metavar="URL", help="The server's root; with another --protocol, the prediction URL."
    ),
]
Run = Annotated[
    Path, typer.Option(metavar="DIR", help="Where the run is stored, and resumes from.")
]
StoredRun = Annotated[Path, typer.Argument(metavar="DIR", help="A run directory.")]
Fresh = Annotated[bool, _switch(None, "--fresh", "Start again; the old run is kept aside.")]
Json = Annotated[bool, _switch(None, "--json", "Print the result as JSON.")]

Heads = Annotated[int | None, _value(_MODEL, "H", "The number of heads.")]
MaxHeads = Annotated[int | None, _value(_MODEL, "H0", "A bound, if the number is not known.")]
Rank = Annotated[int | None, _value(_MODEL, "R", "A bound on the rank of each W.")]
Bias = Annotated[bool, _switch(_MODEL, "--bias", "It may have query biases and an offset.")]
Transformer = Annotated[bool, _switch(_MODEL, "--transformer", "A ReLU layer follows the heads.")]
WeightBound = Annotated[
    float | None, _value(_MODEL, "B", "A bound on |W|, for single and sensing.")
]

Architecture = Annotated[
    str | None,
    _value(
        _MODEL,
        "A",
        "A whole layer's shape, as JSON or TOML; or FILE.py:FUNCTION, for any PyTorch module.",
    ),
]
Code = Annotated[
    str | None,
    _value(
        _MODEL,
        "FILE.py:FUNCTION",
        "For a module of your own: its code, which is never stored.",
        "--architecture",
    ),
]
Device = Annotated[
    str | None, _value(_ATTACK, "D", "Where PyTorch trains a copy: cpu (default), cuda or cuda:1.")
]
Link = Annotated[
    str | None,
    _value(_MODEL, "L", "The answers are probabilities: sigmoid, softmax or log_softmax."),
]

Method = Annotated[str, _value(_ATTACK, "M", f"One of {', '.join(methods.names())}.")]
Seed = Annotated[int | None, _value(_ATTACK, "S", "Fixes the attack's random choices. Default: 0.")]
MaxQueries = Annotated[
    int | None,
    _value(_ATTACK, "N", "Cap all that is sent, with verification and retries.", parser=count),
]
Tolerance = Annotated[
    float | None, _value(_ATTACK, "E", "Go on until the error estimate is below this.")
]
Direct = Annotated[bool, _switch(_ATTACK, "--direct", "Use the direct variant of `paper`.")]
ProbeScale = Annotated[float | None, _value(_ATTACK, "X", "Scale the probe tokens. Default: 1.")]
Inputs = Annotated[
    Path | None,
    _value(
        _COPY, "FILE", "Real inputs: a table, or arrays of any shape. Default: standard normal."
    ),
]
AttackerInputs = Annotated[
    Path | None, _value(_ATTACK, "FILE", "Real inputs that the attacker owns, and may ask about.")
]
Targets = Annotated[
    str | None,
    _value(_COPY, "FILE|COLUMN", "The true labels or values of --inputs. No attack sees them."),
]
InputShape = Annotated[
    str | None,
    _value(_COPY, "3,24", "The shape of one input, as the model takes it; -1 is any length."),
]
IgnoreColumns = Annotated[
    str | None, _value(_COPY, "A,B", "Columns of the table that the model does not take.")
]
Fidelity = Annotated[
    float | None,
    _value(
        _COPY,
        "E",
        "A copy within this output error is a working one. Default: 1%.",
        parser=fraction,
    ),
]

Dim = Annotated[int | None, _value(_ENDPOINT, "D", "The dimension of a token.")]
Precision = Annotated[
    str | None,
    _value(_ENDPOINT, "P", "digits:N, decimals:N, float64, float32, float16, bfloat16 or label:T."),
]
MaxLength = Annotated[int | None, _value(_ENDPOINT, "N", "The longest sequence that it takes.")]
MaxNorm = Annotated[float | None, _value(_ENDPOINT, "R", "The largest token norm that it takes.")]
InputPrecision = Annotated[str | None, _value(_ENDPOINT, "P", "What it rounds tokens to.")]
Compute = Annotated[str | None, _value(_ENDPOINT, "T", "The float type of its arithmetic.")]
Noise = Annotated[float | None, _value(_ENDPOINT, "SD", "The noise that it adds.")]

TopK = Annotated[int | None, _value(_ENDPOINT, "K", "How many entries of a vector it shows.")]
Length = Annotated[int | None, _value(_ENDPOINT, "N", "The only length that it takes.")]
InputRange = Annotated[str | None, _value(_ENDPOINT, "LO,HI", "The range of a token's entries.")]

NewUrl = Annotated[str | None, _value(_CONNECTION, "URL", "In place of the stored URL.", "--url")]
Headers = Annotated[
    list[str] | None,
    _value(
        _CONNECTION,
        "'Name: value'",
        "May be repeated, or put in $ATTENTION_EXTRACTOR_HEADERS. Never stored.",
        "--header",
    ),
]
AllowRemote = Annotated[
    bool, _switch(_CONNECTION, "--allow-remote", "Allow another host, which you run or may test.")
]
Concurrency = Annotated[int | None, _value(_CONNECTION, "N", "Requests in flight. Default: 4.")]
BatchSize = Annotated[
    int | None, _value(_CONNECTION, "N", "Queries per request. Default: 1024; other servers 256.")
]
Retries = Annotated[
    int | None, _value(_CONNECTION, "N", "Per request. Default: 10; 5 before the first answer.")
]
Timeout = Annotated[float | None, _value(_CONNECTION, "S", "Seconds per request. Default: 60.")]
CaBundle = Annotated[Path | None, _value(_CONNECTION, "PEM", "The authorities to trust for https.")]
ClientCert = Annotated[Path | None, _value(_CONNECTION, "PEM", "A certificate to show the server.")]
ClientKey = Annotated[Path | None, _value(_CONNECTION, "PEM", "Its key, if that is another file.")]

Protocol = Annotated[str, _value(_SERVERS, "NAME", "native, kserve-v1, kserve-v2, mlflow or json.")]
Request = Annotated[
    str | None,
    _value(
        _SERVERS, "JSON", 'For json: the body, with "$batch", "$sequence", "$records" or "$record".'
    ),
]
Response = Annotated[
    str | None, _value(_SERVERS, "JMESPATH", "For json: where the reply has the answers.")
]
ExtraInputs = Annotated[
    list[str] | None,
    _value(
        _SERVERS,
        "NAME=VALUE",
        "Fill a further input, such as a mask, with a constant. May be repeated.",
        "--extra-input",
    ),
]
InputName = Annotated[str | None, _value(_SERVERS, "NAME", "The input that takes the tokens.")]
InputType = Annotated[str | None, _value(_SERVERS, "T", "Its type: FP64, FP32, FP16 or BF16.")]
OutputName = Annotated[str | None, _value(_SERVERS, "NAME", "The output to use, of several.")]
OutputIndex = Annotated[int | None, _value(_SERVERS, "I", "The entry to use, if it is a vector.")]

Workers = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Local processes. Default: all cores.")
]
Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run the trials on this Dask cluster.")
]
RemoteScheduler = Annotated[
    bool, _switch(None, "--allow-remote", "Allow a scheduler that is not on loopback.")
]
