"""Run exported files in their own runtimes, and extract their numeric literals."""

import ctypes
import re
import runpy
import subprocess
import zipfile
from pathlib import Path

import numpy as np

SUFFIXES = {
    "c": ".c",
    "c-fixed": ".c",
    "excel": ".xlsx",
    "keras": ".keras",
    "latex": ".tex",
    "litert": ".tflite",
    "onnx": ".onnx",
    "python": ".py",
}
_MAX_OUTPUT_COUNT = 16
_NUMBER = r"(?:-\s*)?(?<![\w.])(?:0x[\da-fA-F]+|\d+\.?\d*(?:[eE][-+]?\d+)?)"
_COMMENTS_AND_STRINGS = {
    ".c": r'/\*.*?\*/|//[^\n]*|"[^"\n]*"',
    ".py": r'""".*?"""|#[^\n]*|"[^"\n]*"',
    ".tex": r"(?<!\\)%[^\n]*|\\(?:text|mathrm|mathit|texttt)\{[^}]*\}",
}


def run_c(path: Path, inputs: np.ndarray) -> np.ndarray:
    """Compile the C file `path`, and return the outputs of `evowire_predict` for `inputs`.

    The result has shape (rows, _MAX_OUTPUT_COUNT) and the dtype of `inputs`; unused columns are 0.
    """
    library_path = path.with_suffix(".so")
    subprocess.run(["cc", "-shared", "-fPIC", path, "-o", library_path, "-lm"], check=True)
    predict = ctypes.CDLL(str(library_path)).evowire_predict
    outputs = np.zeros((len(inputs), _MAX_OUTPUT_COUNT), inputs.dtype)
    for input_row, output_row in zip(inputs, outputs, strict=True):
        predict(input_row.ctypes, output_row.ctypes)
    return outputs


def run_python(path: Path, inputs: np.ndarray) -> np.ndarray:
    return runpy.run_path(str(path))["predict"](inputs)


def run_onnx(path: Path, inputs: np.ndarray) -> np.ndarray:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    (outputs,) = session.run(None, {session.get_inputs()[0].name: inputs})
    return outputs


def run_keras(path: Path, inputs: np.ndarray) -> np.ndarray:
    import keras

    return np.asarray(keras.saving.load_model(path)(inputs))


def run_litert(path: Path, inputs: np.ndarray) -> np.ndarray:
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(str(path)).get_signature_runner()
    (outputs,) = runner(**dict.fromkeys(runner.get_input_details(), inputs)).values()
    return outputs


RUNTIMES = {
    "c": run_c,
    "c-fixed": run_c,
    "keras": run_keras,
    "litert": run_litert,
    "onnx": run_onnx,
    "python": run_python,
}


def extract_literals(path: Path) -> list[str]:
    """Return the numeric literals of source text or a workbook's formulas, else an empty list."""
    if path.suffix == ".xlsx":
        with zipfile.ZipFile(path) as workbook:
            sheet = workbook.read("xl/worksheets/sheet1.xml").decode()
        code = " ".join(re.findall(r"<f>(.*?)</f>", sheet))
    elif path.suffix in _COMMENTS_AND_STRINGS:
        pattern = _COMMENTS_AND_STRINGS[path.suffix]
        code = re.sub(pattern, " ", path.read_text("utf-8"), flags=re.DOTALL)
    else:
        return []
    return ["".join(literal.split()) for literal in re.findall(_NUMBER, code)]
