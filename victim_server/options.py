"""The flags that several `victim-server` commands share."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from attention_core.io.console import count


def _option(panel: str, metavar: str, text: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel=panel, **more)


_defence, _model = partial(_option, "Defences"), partial(_option, "Random model")

Output = Annotated[
    Path, typer.Option("--output", "-o", help="The model file to write: .json or .safetensors.")
]

Dim = Annotated[int | None, _model("D", "The dimension of a token.")]
Heads = Annotated[int | None, _model("H", "The number of heads.")]
Rank = Annotated[int | None, _model("R", "The rank of each W. Default: full.")]
Ffn = Annotated[int | None, _model("M", "Make it a one-layer ReLU Transformer of this width.")]
Bias = Annotated[
    bool,
    typer.Option("--bias", help="Add query biases and an offset.", rich_help_panel="Random model"),
]
Seed = Annotated[
    int | None, _model("S", "Whoever knows the seed knows the model. Default: secret.")
]

Precision = Annotated[
    str,
    _defence("P", "digits:N, decimals:N, float64, float32, float16, bfloat16 or label:T."),
]
Compute = Annotated[
    str | None,
    typer.Option(metavar="T", help="Do all arithmetic in float32 or float64. Default: exact."),
]
Noise = Annotated[float | None, _defence("SD", "Add Gaussian noise before rounding.")]
NoiseMode = Annotated[str, _defence("MODE", "fresh: drawn each time. fixed: the same per input.")]
MaxNorm = Annotated[float | None, _defence("R", "Refuse tokens with a larger Euclidean norm.")]
MaxLength = Annotated[int | None, _defence("N", "Refuse longer sequences. Default: 256.")]
InputPrecision = Annotated[str | None, _defence("P", "Round the tokens to this precision.")]
Quota = Annotated[int | None, _defence("N", "Answer at most this many queries.", parser=count)]
ClassQuota = Annotated[
    int, _defence("N", "Queries per student, unless the roster gives a quota.", parser=count)
]
Rate = Annotated[float | None, _defence("N", "Answer at most this many queries a second.")]

TopK = Annotated[
    int | None, _defence("K", "Of a layer's outputs, show the K largest. 1 gives the label alone.")
]
Architecture = Annotated[
    str | None,
    typer.Option(metavar="A", help="The architecture of the model: a JSON or TOML file."),
]

Policy = Annotated[Path | None, _defence("FILE", "An audit's policy.json. Flags override it.")]
Mark = Annotated[str | None, _defence("2%", "Mark the answers, so that a copy can be traced.")]
Alarm = Annotated[
    str | None, _defence("MODE", "report or refuse a client whose queries are unlike --inputs.")
]
ClientQuota = Annotated[
    int | None, _defence("N", "A quota for each X-Client header or address.", parser=count)
]
OwnDefences = Annotated[
    list[str] | None,
    typer.Option(
        "--defence",
        metavar="FILE.py:FUNCTION",
        help="A function of your own that changes a batch of answers.",
        rich_help_panel="Defences",
    ),
]
State = Annotated[Path | None, _defence("DIR", "Keep the key, the quotas and the log here.")]
Inputs = Annotated[
    Path | None, _defence("FILE", "Inputs like honest users'. Default: standard normal.")
]
IgnoreColumns = Annotated[str | None, _defence("A,B", "Columns of --inputs that are no features.")]
InputShape = Annotated[
    str | None, typer.Option(metavar="3,24", help="The shape of one input to a model of your own.")
]

Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free port.")]
# A parent that holds our stdin can be killed outright without leaving a server behind.
StopWithStdin = Annotated[bool, typer.Option("--stop-with-stdin", hidden=True)]
