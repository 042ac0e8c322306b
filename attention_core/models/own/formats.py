"""Model formats that are never loaded, and the lines that export each of them to ONNX."""

from pathlib import Path

from attention_core.errors import InputError
from attention_core.io.files import PICKLE_SUFFIXES

_TORCH = """\
    torch.onnx.export({}, (example_batch,), "model.onnx")"""
_PYTORCH = (
    "from the script that has the module in eval mode:\n" + _TORCH.format("model") + "\n"
    "For one attention block or layer, save the state dict as safetensors and use "
    "`victim-server import`"
)
_SCIKIT = """from the script that has the estimator:
    onnx.save(skl2onnx.to_onnx(model, example_batch), "model.onnx")
For a PyTorch module, use torch.onnx.export"""
_PICKLE = "looks like a pickle or TorchScript, which can run code and is never loaded"
_FORMATS = {
    **dict.fromkeys((*PICKLE_SUFFIXES, ".ts", ".jit", ".torchscript"), (_PICKLE, _PYTORCH)),
    **dict.fromkeys((".pkl", ".pickle", ".joblib", ".sav"), (_PICKLE, _SCIKIT)),
    ".pt2": (
        "is an exported PyTorch program, which can hold pickles and is never loaded",
        "if you trust the file:\n" + _TORCH.format('torch.export.load("model.pt2")'),
    ),
    **dict.fromkeys(
        (".keras", ".h5"),
        ("is a Keras model", 'with Keras:\n    model.export("model.onnx", format="onnx")'),
    ),
}
_FOLDERS = {
    "config.json": (
        "is a `transformers` folder",
        "with its own class:\n"
        + _TORCH.format("ItsClass.from_pretrained(folder).eval()")
        + "\nFor one attention block or layer, use `victim-server import`",
    ),
    "saved_model.pb": (
        "is a TensorFlow SavedModel",
        "with tf2onnx:\n    python -m tf2onnx.convert --saved-model FOLDER --output model.onnx",
    ),
}


def refuse_other_formats(path: Path) -> None:
    marks = (advice for name, advice in _FOLDERS.items() if (path / name).is_file())
    if found := next(marks, None) if path.is_dir() else _FORMATS.get(path.suffix.lower()):
        raise InputError(
            f"{path} {found[0]}. Give FILE.py:FUNCTION for a function of yours that returns the "
            f"model, or export it to ONNX {found[1]}"
        )
    if path.is_dir():
        raise InputError(f"{path} is a folder: name a model file, a .onnx file or FILE.py:FUNCTION")
