"""Sentence embeddings on this machine, through ONNX Runtime. Needs the `local` extra."""

import functools
import json
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eval_pipeline.model.errors import format_install_hint
from eval_pipeline.transport.errors import CallError

BATCH_SIZE = 32
DEFAULT_MAX_TOKENS = 256
_WEIGHTS = "onnx/model.onnx", "model.onnx"
_SETTINGS = "sentence_bert_config.json", "1_Pooling/config.json"
# The default model of nlp:mrr. The same weights are more widely mirrored as this ONNX export.
_ONNX_REPOSITORIES = {"sentence-transformers/all-MiniLM-L6-v2": "Xenova/all-MiniLM-L6-v2"}
_LOAD_LOCK = threading.Lock()


def embed(model: str, texts: Sequence[str]) -> NDArray[np.float64]:
    """Return a unit-length row for each text. `model` is a Hugging Face id or a directory.

    It blocks, and raises CallError if the model cannot be loaded.
    """
    with _LOAD_LOCK:
        encoder = _load_encoder(model)
    if isinstance(encoder, str):
        raise CallError("Embedding", f"the local model {model} cannot be loaded: {encoder}")
    batches = [encoder.encode(texts[n : n + BATCH_SIZE]) for n in range(0, len(texts), BATCH_SIZE)]
    return np.concatenate(batches) if batches else np.empty((0, 0))


class _Encoder:
    def __init__(self, directory: Path) -> None:
        import onnxruntime
        from tokenizers import Tokenizer

        weights = _find_weights(directory)
        if not weights:
            raise FileNotFoundError(f"it has no {_WEIGHTS[0]}; choose a model with ONNX weights")
        onnxruntime.disable_telemetry_events()  # in case the host program imported it first
        settings: dict[str, Any] = {}
        for path in filter(Path.is_file, (directory / name for name in _SETTINGS)):
            settings |= json.loads(path.read_bytes())
        pooling = {key for key, on in settings.items() if key.startswith("pooling_mode_") and on}
        if unsupported_modes := pooling - {"pooling_mode_cls_token", "pooling_mode_mean_tokens"}:
            raise ValueError(
                f"it needs {min(unsupported_modes)}, which is not supported; choose a model with "
                "mean or first-token (CLS) pooling"
            )
        self._first_token_only = "pooling_mode_cls_token" in pooling
        self._model = onnxruntime.InferenceSession(weights, providers=["CPUExecutionProvider"])
        self._tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
        padding = self._tokenizer.padding or {}
        self._tokenizer.enable_padding(pad_id=padding.get("pad_id", 0))
        self._tokenizer.enable_truncation(settings.get("max_seq_length") or DEFAULT_MAX_TOKENS)

    def encode(self, texts: Sequence[str]) -> NDArray[np.float64]:
        rows = self._tokenizer.encode_batch(list(texts))
        mask = np.array([row.attention_mask for row in rows], np.int64)
        arrays = {
            "input_ids": np.array([row.ids for row in rows], np.int64),
            "attention_mask": mask,
            "token_type_ids": np.zeros_like(mask),
        }
        inputs = {
            model_input.name: arrays[model_input.name] for model_input in self._model.get_inputs()
        }
        tokens = self._model.run(None, inputs)[0].astype(np.float64)
        pooled = tokens[:, 0] if self._first_token_only else (tokens * mask[..., None]).sum(1)
        return np.asarray(pooled / np.linalg.norm(pooled, axis=1, keepdims=True))


@functools.cache
def _load_encoder(model: str) -> _Encoder | str:
    """Return the encoder or an error message. Errors are cached so that no download is repeated."""
    # ONNX Runtime sends telemetry on import, before `disable_telemetry_events` can be called.
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", ORT_DISABLE_TELEMETRY="1")
    try:
        directory = Path(model).expanduser()
        return _Encoder(directory if directory.is_dir() else _download_model(model))
    except ImportError as error:
        return f"{error}; {format_install_hint('local')}"
    except Exception as error:  # ONNX Runtime's and the tokenizer's errors share no other base
        return " ".join(str(error).split())


def _download_model(model: str) -> Path:
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    repository = model if "/" in model else f"sentence-transformers/{model}"
    repository = _ONNX_REPOSITORIES.get(repository, repository)
    cached = try_to_load_from_cache(repository, "tokenizer.json")
    if isinstance(cached, str) and _find_weights(Path(cached).parent):
        return Path(cached).parent
    patterns = [*_WEIGHTS, *(f"{name}_data" for name in _WEIGHTS), *_SETTINGS]
    snapshot_download(repository, allow_patterns=patterns)
    # Downloaded last, so that an interrupted download is not mistaken for a complete model.
    return Path(snapshot_download(repository, allow_patterns=["tokenizer.json"]))


def _find_weights(directory: Path) -> Path | None:
    return next(filter(Path.is_file, (directory / name for name in _WEIGHTS)), None)
