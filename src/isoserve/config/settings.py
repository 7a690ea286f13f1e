"""Every setting, declared once with its type, its default, and its flag or environment variable."""

from functools import partial
from typing import Annotated, Any, Literal

import msgspec

from isoserve.config.declarations import Flag, Variable

PAGE_SIZE = 16
"""Tokens in a page of the KV cache. The arithmetic depends on it, so it is not a setting."""

LogprobsMode = Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
Quantization = Literal[
    "int8", "int8-hadamard", "int4", "fp8", "bitsandbytes", "gptq", "awq", "compressed-tensors", "modelopt",
    "modelopt_fp4", "modelopt_mixed", "mxfp4", "gpt_oss_mxfp4", "gguf",
]  # fmt: skip

# The headings of `--help`, in order.
GROUPS = (
    *("model", "engine", "ranks", "adapters", "images", "text and sampling", "tools and structured output"),
    *("listening", "API", "logging"),
)
_model, _engine, _ranks, _adapters, _images, _text, _tools, _listening, _api, _logging = (
    partial(Flag, group) for group in GROUPS
)

_DTYPE_SYNONYMS = {"half": "float16", "float": "float32"}
# vLLM also names a format after the kernel that runs it.
_QUANTIZATION_SYNONYMS = {
    "None": None,
    "compressed_tensors": "compressed-tensors",
    **dict.fromkeys(("gptq_marlin", "gptq_bitblas", "auto_gptq"), "gptq"),
    **dict.fromkeys(("awq_marlin", "auto_awq"), "awq"),
}


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class Speculation(msgspec.Struct, frozen=True):
    """The keys of `--speculative-config`."""

    method: Literal["none", "ngram", "draft_model"] = "ngram"
    model: str | None = None
    # The longest draft. The engine shortens it as acceptance falls or the load rises.
    num_speculative_tokens: int | None = None
    prompt_lookup_min: int | None = None
    prompt_lookup_max: int | None = None


class LoraModule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One entry of `--lora-modules`."""

    name: str
    # A folder or a hub id.
    path: str
    base_model_name: str | None = None


class Shorthands(msgspec.Struct, frozen=True, kw_only=True):
    """Flags that `resolve` folds into other settings."""

    task: Annotated[
        Literal["auto", "generate", "embed", "classify"] | None,
        _model(
            "vLLM's earlier flag for --runner and --convert",
            synonyms={"embedding": "embed", "score": "classify", "reward": "classify"},
        ),
    ] = None
    rope_scaling: Annotated[dict[str, Any] | None, _model("the same as --hf-overrides.rope_scaling")] = None
    rope_theta: Annotated[float | None, _model("the same as --hf-overrides.rope_theta")] = None
    speculative_config: Annotated[
        dict[str, Any],
        _engine("method (none, ngram, draft_model), model, num_speculative_tokens", alias="-sc"),
    ] = {}
    spec_method: Annotated[str | None, _engine("the same as --speculative-config.method")] = None
    spec_model: Annotated[str | None, _engine("the same as --speculative-config.model")] = None
    spec_tokens: Annotated[int | None, _engine("the same as --speculative-config.num_speculative_tokens")] = (
        None
    )


class TextConfig(msgspec.Struct, frozen=True, kw_only=True):
    """How text becomes requests. The server and `LLM` read it, and the engine never does.

    `run-batch` digests these fields' names and values, so a rename would stop stored batches from resuming.
    """

    tokenizer: Annotated[str | None, _text("a folder or hub id (default: the model)")] = None
    tokenizer_mode: Annotated[
        Literal["auto", "hf", "slow", "mistral", "deepseek_v32"],
        _text("auto, hf (or slow, the same), mistral or deepseek_v32"),
    ] = "auto"
    tokenizer_revision: Annotated[str | None, _text("the tokenizer's hub revision")] = None
    trust_remote_code: Annotated[bool, _text("let the checkpoint's tokenizer code run")] = False
    skip_tokenizer_init: Annotated[bool, _text("take and give token ids only")] = False
    chat_template: Annotated[str | None, _text("a Jinja file, or the template itself", common=True)] = None
    chat_template_content_format: Annotated[
        Literal["auto", "string", "openai"], _text("auto, string or openai")
    ] = "auto"
    default_chat_template_kwargs: Annotated[dict[str, Any], _text("variables for the template")] = {}
    generation_config: Annotated[
        str, _text("sampling defaults: auto (the model's), vllm (none) or a folder")
    ] = "auto"
    override_generation_config: Annotated[
        dict[str, Any], _text("sampling defaults, such as temperature", common=True)
    ] = {}
    # With None, the seeds come from the system's entropy.
    seed: Annotated[
        int | None,
        _text("seeds the choice of seeds for requests without one", minimum=-(2**63), common=True),
    ] = None
    max_logprobs: Annotated[int, _text("most logprobs a position ({default}; -1: no limit)", minimum=-1)] = 20

    enable_auto_tool_choice: Annotated[bool, _tools("let the model choose to call tools", common=True)] = (
        False
    )
    tool_call_parser: Annotated[
        str | None,
        _tools(
            "the format of its calls, such as hermes (default: the family's)",
            synonyms={"": None},
            common=True,
        ),
    ] = None
    reasoning_parser: Annotated[
        str | None,
        _tools(
            "the format of its reasoning: qwen3, deepseek_r1, glm45 and others",
            synonyms={"": None},
            common=True,
        ),
    ] = None
    structured_outputs_config: Annotated[
        dict[str, Any], _tools("disable_any_whitespace, disable_additional_properties, enable_in_reasoning")
    ] = {}


class ServerConfig(msgspec.Struct, frozen=True, kw_only=True):
    """How requests arrive and replies leave. Only the front end's process reads it."""

    host: Annotated[str, _listening("the address ({default})", common=True)] = "0.0.0.0"
    port: Annotated[int, _listening("the port ({default})", minimum=0, maximum=65535, common=True)] = 8000
    uds: Annotated[str | None, _listening("a Unix socket, in place of host and port")] = None
    root_path: Annotated[str, _listening("the path prefix behind a proxy")] = ""
    api_key: Annotated[
        tuple[str, ...], _listening("keys that clients must send (default: VLLM_API_KEY)", common=True)
    ] = ()
    ssl_keyfile: Annotated[str | None, _listening("the TLS key")] = None
    ssl_certfile: Annotated[str | None, _listening("the TLS certificate")] = None
    ssl_ca_certs: Annotated[str | None, _listening("authorities for client certificates")] = None
    ssl_cert_reqs: Annotated[
        Literal[0, 1, 2], _listening("client certificates: 0 none, 1 optional, 2 required", minimum=0)
    ] = 0
    allowed_origins: Annotated[
        tuple[str, ...], _listening("CORS origins, as a JSON list", syntax="json")
    ] = ()
    allowed_methods: Annotated[tuple[str, ...], _listening("CORS methods, as a JSON list", syntax="json")] = (
        "*",
    )
    allowed_headers: Annotated[tuple[str, ...], _listening("CORS headers, as a JSON list", syntax="json")] = (
        "*",
    )
    allow_credentials: Annotated[bool, _listening("allow CORS credentials")] = False
    keep_alive_timeout: Annotated[int, Variable("VLLM_HTTP_TIMEOUT_KEEP_ALIVE")] = 5

    lora_modules: Annotated[
        tuple[LoraModule, ...],
        _adapters("adapters to serve: NAME=PATH, or JSON with name and path", common=True),
    ] = ()
    allow_runtime_lora_updating: Annotated[bool, Variable("VLLM_ALLOW_RUNTIME_LORA_UPDATING")] = False

    with_model: Annotated[
        tuple[str, ...],
        _api(
            "one more model to serve: its name, or its flags as a JSON object", syntax="repeated", common=True
        ),
    ] = ()
    served_model_name: Annotated[
        tuple[str, ...], _api("names that requests may use (default: MODEL)", common=True)
    ] = ()
    response_role: Annotated[str, _api("the role of chat replies ({default})")] = "assistant"
    trust_request_chat_template: Annotated[bool, _api("let requests bring a chat template")] = False
    exclude_tools_when_tool_choice_none: Annotated[bool, _api("keep such tools out of the prompt")] = False
    enable_prompt_tokens_details: Annotated[bool, _api("report cached_tokens")] = False
    enable_force_include_usage: Annotated[bool, _api("put usage in every chunk")] = False
    return_tokens_as_token_ids: Annotated[bool, _api("name tokens token_id:N in logprobs")] = False
    enable_request_id_headers: Annotated[bool, _api("send X-Request-Id")] = False
    enable_tokenizer_info_endpoint: Annotated[bool, _api("add /tokenizer_info")] = False
    disable_fastapi_docs: Annotated[bool, _api("leave out /openapi.json")] = False
    stream_interval: Annotated[int, _api("tokens in a chunk ({default})")] = 1
    max_num_queued_reqs: Annotated[
        int | None, _api("answer 503 past this many unfinished choices (32768)", minimum=0, common=True)
    ] = None
    max_num_queued_tokens: Annotated[
        int | None, _api("answer 503 past this many unread prompt tokens (8m)", syntax="size", minimum=0)
    ] = None
    shutdown_timeout: Annotated[
        float | None, _api("seconds that open requests get after SIGTERM (no limit)", minimum=0, rare=True)
    ] = None
    watchdog_timeout: Annotated[
        float, _api("seconds before a stalled engine is replaced ({default:g})", minimum=0.1)
    ] = 10.0
    audit_rate: Annotated[
        float,
        _api("the share of replies to compute again without the cache ({default:g})", minimum=0, maximum=1),
    ] = 0.0
    dev_mode: Annotated[bool, Variable("VLLM_SERVER_DEV_MODE")] = False
    enable_responses_api_store: Annotated[bool, Variable("VLLM_ENABLE_RESPONSES_API_STORE")] = False
    max_choices: Annotated[int, Variable("VLLM_MAX_N_SEQUENCES")] = 16384
    max_reply_mib: Annotated[int | None, Variable("ISOSERVE_MAX_REPLY_MIB")] = None
    max_prompts: Annotated[int, Variable("VLLM_MAX_COMPLETION_PROMPTS")] = 1024

    log_level: Annotated[
        Literal["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"] | None,
        _logging(
            "DEBUG, INFO, WARNING or ERROR (default: VLLM_LOGGING_LEVEL, or INFO)",
            synonyms={"NOTSET": "DEBUG"},
            case=str.upper,
            common=True,
            rare=True,
        ),
    ] = None
    enable_log_requests: Annotated[bool, _logging("log each request, with its prompt", common=True)] = False
    max_log_len: Annotated[
        int | None, _logging("most characters or ids of a prompt in the log", minimum=0)
    ] = None
    disable_log_stats: Annotated[bool, _logging("don't log throughput")] = False
    uvicorn_log_level: Annotated[
        Literal["critical", "error", "warning", "info", "debug", "trace"],
        _logging("the HTTP server's level ({default})", case=str.lower),
    ] = "info"
    disable_uvicorn_access_log: Annotated[bool, _logging("don't log HTTP requests")] = False


class Address(msgspec.Struct, frozen=True):
    """Where a `HandshakeListener` waits for one connection."""

    host: str
    port: int
    # The secret that the connecting side must send first.
    token: str


class Peer(msgspec.Struct, frozen=True):
    """A worker that Ray has started, which waits for rank 0 to connect to it."""

    address: Address
    local_rank: int
    local_world_size: int
    threads: int


class Config(msgspec.Struct, frozen=True, kw_only=True):
    """All the settings of one deployment. `resolve` builds it once, and every process gets a copy."""

    model: Annotated[str, _model("a folder, a GGUF file or a Hugging Face hub id; the same as MODEL")]
    revision: Annotated[str | None, _model("the hub branch, tag or commit")] = None
    download_dir: Annotated[str | None, _model("where hub files are kept")] = None
    hf_token: Annotated[
        str | None, _model("the hub token (default: HF_TOKEN or the saved login)", syntax="optional")
    ] = None
    # For an engine that replaces another: the folder in which the first one found each model, by its name.
    # A hub's branch or a symbolic link may have moved since. A path is bytes, as it needn't be UTF-8.
    folders: dict[str, bytes] = {}
    hf_overrides: Annotated[dict[str, Any], _model("values that replace those of config.json")] = {}
    load_format: Annotated[
        Literal["auto", "hf", "mistral", "gguf", "dummy"],
        _model(
            "auto, hf, safetensors, mistral, gguf, bitsandbytes, or dummy for random weights",
            synonyms={"safetensors": "auto"},
        ),
    ] = "auto"
    config_format: Annotated[
        Literal["auto", "hf", "mistral"], _model("auto, hf (config.json) or mistral (params.json)")
    ] = "auto"
    runner: Annotated[
        Literal["auto", "generate", "pooling"], _model("auto, generate, or pooling for vectors and scores")
    ] = "auto"
    convert: Annotated[
        Literal["auto", "none", "embed", "classify"],
        _model("auto, none, or embed or classify to give the model that head"),
    ] = "auto"
    pooler_config: Annotated[
        dict[str, Any], _model("pooling_type, use_activation, dimensions and others")
    ] = {}
    use_tqdm_on_load: Annotated[bool, _model("show progress as the weights load (on)")] = True
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        _model("auto, bfloat16, float16 or float32", synonyms=_DTYPE_SYNONYMS, common=True),
    ] = "auto"
    # With `auto`, the cache has the model's dtype.
    kv_cache_dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32", "fp8"],
        _model("auto, bfloat16, float16, float32 or fp8", synonyms=_DTYPE_SYNONYMS | {"fp8_e4m3": "fp8"}),
    ] = "auto"
    # The other values of the type only name the format that a checkpoint already has.
    quantization: Annotated[
        Quantization | None,
        _model(
            "int8, int8-hadamard, int4, fp8 or bitsandbytes, on load (default: as stored)",
            alias="-q",
            synonyms=_QUANTIZATION_SYNONYMS,
            common=True,
        ),
    ] = None
    # None is the model's own limit, and -1 is the most that fits the cache.
    max_model_len: Annotated[
        int | None,
        _model(
            "most tokens in a prompt and its reply; auto is the most that fit",
            syntax="size",
            synonyms={"auto": -1},
            minimum=-1,
            common=True,
        ),
    ] = None
    allow_long_max_model_len: Annotated[bool, Variable("VLLM_ALLOW_LONG_MAX_MODEL_LEN")] = False

    device: Annotated[
        Literal["auto", "cpu", "cuda"], _engine("auto (a GPU if there is one), cpu or cuda")
    ] = "auto"
    enforce_eager: Annotated[bool, _engine("on a GPU, launch each kernel without CUDA graphs")] = False
    threads: Annotated[
        int | None, _engine("compute threads (default: one for each usable core)", maximum=4096, common=True)
    ] = None
    # From VLLM_CPU_OMP_THREADS_BIND. One machine's ranks divide `cores`, unless each has its `rank_cores`.
    cores: tuple[int, ...] | None = None
    rank_cores: tuple[tuple[int, ...], ...] = ()
    # False if VLLM_CPU_OMP_THREADS_BIND is `nobind`.
    pins_threads: bool = True
    max_num_seqs: Annotated[int, _engine("most requests in a step ({default})", common=True)] = 128
    max_num_batched_tokens: Annotated[int, _engine("most tokens in a step ({default})", syntax="size")] = 2048
    enable_prefix_caching: Annotated[bool, _engine("reuse the cache of a shared prefix (on)")] = True
    disk_cache_dir: Annotated[str | None, _engine("a folder in which the prefix cache is also kept")] = None
    disk_cache_bytes: Annotated[int, _engine("size limit of that folder (16G)", syntax="size")] = 16 << 30
    enable_chunked_prefill: Annotated[bool, _engine("read long prompts over several steps (on)")] = True
    long_prefill_token_threshold: Annotated[
        int, _engine("most tokens of one prompt in a step (0: no limit)", minimum=0)
    ] = 0
    scheduling_policy: Annotated[Literal["fcfs", "priority"], _engine("fcfs or priority")] = "fcfs"
    gpu_memory_utilization: Annotated[
        float | None,
        _engine(
            "the share of memory for weights and cache",
            alias="--device-memory-utilization",
            minimum=0.001,
            maximum=1,
        ),
    ] = None
    kv_cache_memory_bytes: Annotated[
        int | None,
        _engine("the cache's size; overrides --gpu-memory-utilization", syntax="size", common=True),
    ] = None
    num_gpu_blocks_override: Annotated[int | None, _engine("the cache's size in blocks; overrides both")] = (
        None
    )
    block_size: Annotated[int, _engine("tokens in one of those blocks ({default})")] = PAGE_SIZE
    # Beside other models: what their weights take, and how many models divide the rest for their caches.
    neighbour_bytes: int = 0
    num_cache_sharers: int = 1
    speculation: Speculation = Speculation()

    # The threads and the size of the cache, above, count for each rank.
    tensor_parallel_size: Annotated[
        int, _ranks("ranks that divide the weights ({default})", alias="-tp", common=True)
    ] = 1
    decode_context_parallel_size: Annotated[
        int, _ranks("how many of them divide a request's cache ({default})", alias="-dcp", common=True)
    ] = 1
    data_parallel_size: Annotated[
        int, _ranks("replicas of the engine ({default})", alias="-dp", common=True)
    ] = 1
    distributed_executor_backend: Annotated[
        Literal["mp", "ray"], _ranks("mp (this machine; uni is the same) or ray", synonyms={"uni": "mp"})
    ] = "mp"
    # The launcher sets these two: the index of the engine's first rank among all the ranks on its machine,
    # and the number of those ranks. Under `mp`, the engine's other ranks take the following indices.
    local_rank: int = 0
    local_world_size: int = 1
    # Under `ray`, the launcher lists ranks 1 and up here.
    peers: tuple[Peer, ...] = ()

    enable_lora: Annotated[bool, _adapters("allow LoRA adapters", common=True)] = False
    max_lora_rank: Annotated[int, _adapters("the largest rank of an adapter ({default})")] = 16

    language_model_only: Annotated[bool, _images("load no vision tower, and read only text")] = False
    limit_mm_per_prompt: Annotated[
        dict[str, int], _images("the most images in a prompt, as JSON (999)", syntax="json")
    ] = {}
    mm_processor_kwargs: Annotated[
        dict[str, Any], _images("values that replace those of preprocessor_config.json")
    ] = {}
    allowed_media_domains: Annotated[
        tuple[str, ...], _images("the only hosts that images may come from (default: public ones)")
    ] = ()
    allowed_local_media_path: Annotated[str | None, _images("the folder that file: URLs may read from")] = (
        None
    )

    logprobs_mode: Annotated[
        LogprobsMode, _text("raw_logprobs, raw_logits, processed_logprobs or processed_logits")
    ] = "raw_logprobs"

    text: TextConfig = TextConfig()
    server: ServerConfig = ServerConfig()

    @property
    def max_images(self) -> int:
        return 0 if self.language_model_only else max(0, self.limit_mm_per_prompt.get("image", 999))


def served_names(config: Config) -> tuple[str, ...]:
    """The names that requests may give for the base model. Replies carry the first."""
    return config.server.served_model_name or (config.model,)
