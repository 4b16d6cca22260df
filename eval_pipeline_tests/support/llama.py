"""A real language model behind a real server: SmolLM2-135M-Instruct on llama.cpp.

The model is too small to answer reliably, so tests assert only on the structure of its replies.
"""

import json
import subprocess
import urllib.request
from pathlib import Path

from eval_pipeline_tests.support.programs import (
    CACHE_DIRECTORY,
    ServerProcess,
    acquire_process_lock,
    find_free_port,
    install_environment,
)

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Llama(ServerProcess):
    """Serves the OpenAI API at `url`/v1 and the Anthropic API at `url`."""

    model = "smol"
    key = "llama-test-key-123"

    def __init__(self, directory):
        bin_directory, port = _install_llama_cpp(), find_free_port()
        self.url = f"http://127.0.0.1:{port}"
        command = [bin_directory / "llama-server", "-m", prepare_weights(), "--alias", self.model]
        command += ["--host", "127.0.0.1", "--port", port, "--api-key", self.key]
        super().__init__(
            [*command, "-c", 8192, "-t", 2, "--offline", "--no-webui"],
            directory / "llama.log",
            lambda: urllib.request.urlopen(f"{self.url}/health").status == 200,
        )


def _install_llama_cpp():
    return install_environment("llama", "llama.cpp * cpu*")


def prepare_weights():
    quantised, unquantised = CACHE_DIRECTORY / "smol-q8.gguf", CACHE_DIRECTORY / "smol-f32.gguf"
    with acquire_process_lock("weights"):
        if not quantised.exists():
            _convert_to_gguf(unquantised)
            partial_path = quantised.with_suffix(".part")
            command = [_install_llama_cpp() / "llama-quantize", unquantised, partial_path, "Q8_0"]
            subprocess.run(command, check=True, capture_output=True)
            partial_path.rename(quantised)
            unquantised.unlink()
    return quantised


def _convert_to_gguf(target):
    """Rewrite the safetensors as GGUF; the llama.cpp package has no converter."""
    import gguf
    import ml_dtypes  # noqa: F401 (registers bfloat16 with numpy)
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    def download_json(name):
        return json.loads(Path(hf_hub_download(REPOSITORY, name)).read_bytes())

    config, tokenizer = download_json("config.json"), download_json("tokenizer.json")
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    token_type = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [token_type.CONTROL if t in special else token_type.NORMAL for t in tokens]
    )
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(download_json("tokenizer_config.json")["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, tensor in load_file(hf_hub_download(REPOSITORY, "model.safetensors")).items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp expects the two halves of each rotary head interleaved.
            halves = tensor.reshape(-1, 2, half_head, tensor.shape[1])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        writer.add_tensor(names.get_name(name, (".weight",)), tensor.astype("float32"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
