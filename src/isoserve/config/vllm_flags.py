"""The flags of vLLM that isoserve doesn't implement. Each has no effect here, or is refused by name."""

from typing import Any, NamedTuple

from isoserve.config.declarations import Syntax

ALIASES = {
    "compilation_config": "-cc",
    "optimization_level": "-O",
    "attention_config": "-ac",
    "enable_expert_parallel": "-ep",
    "api_server_count": "-asc",
    "pipeline_parallel_size": "-pp",
    "prefill_context_parallel_size": "-pcp",
    "nnodes": "-n",
    "node_rank": "-r",
    "data_parallel_rank": "-dpn",
    "data_parallel_start_rank": "-dpr",
    "data_parallel_size_local": "-dpl",
    "data_parallel_address": "-dpa",
    "data_parallel_rpc_port": "-dpp",
    "data_parallel_backend": "-dpb",
    "data_parallel_hybrid_lb": "-dph",
    "data_parallel_external_lb": "-dpe",
    "data_parallel_multi_port_external_lb": "-dpm",
    "diffusion_config": "-dc",
}


def _flags(**names: str) -> dict[str, Any]:
    """Map each flag to its syntax. Each keyword is a syntax, and its value lists the flags that have it."""
    return {name: syntax for syntax, listed in names.items() for name in listed.split()}


# These tune vLLM's internals and can't change a reply. Nor can any other flag that starts with `mm_`.
_NO_EFFECT: dict[str, Syntax] = _flags(
    switch="""enable_expert_parallel enable_eplb disable_custom_all_reduce disable_cascade_attn
        async_scheduling fully_sharded_loras disable_log_requests enable_reasoning
        disable_async_output_proc enable_sleep_mode""",
    value="""optimization_level max_cudagraph_capture_size performance_mode attention_backend moe_backend
        all2all_backend dcp_comm_backend cp_kv_cache_interleave_size prefix_caching_hash_algo cpu_offload_gb
        api_server_count max_parallel_loading_workers safetensors_load_strategy model_impl swap_space
        guided_decoding_backend num_scheduler_steps max_seq_len_to_capture tokenizer_pool_size
        tokenizer_pool_type tokenizer_pool_extra_config compilation_config attention_config kernel_config
        max_loras max_cpu_loras""",
    values="cudagraph_capture_sizes",
)
_RARE_NO_EFFECT: dict[str, Syntax] = {
    # Kernels, loading and placement.
    **_flags(
        switch="""allow_deprecated_quantization use_fp64_gumbel enable_cumem_allocator
            enable_nccl_comm_suspend sleep_mode_offload_cudagraph enable_flashinfer_autotune numa_bind
            enable_mixed_moe_lora_format enable_moe_shared_loras fail_on_environ_validation
            specialize_active_lora enable_scale_out""",
        value="""renderer_num_workers safetensors_prefetch_num_threads safetensors_prefetch_block_size
            model_loader_extra_config pt_load_map_location ir_op_priority linear_backend additional_config
            offload_backend offload_group_size offload_num_in_group offload_prefetch_step""",
        values="""ignore_patterns sleep_preserve_parameter_names numa_bind_nodes numa_bind_cpus
            cpu_offload_params offload_params""",
    ),
    # The scheduler and the cache.
    **_flags(
        switch="""long_prefill_token_threshold_adaptive scheduler_reserve_full_isl kv_sharing_fast_prefill
            disable_hybrid_kv_cache_manager swa_bounded_replay""",
        value="""max_num_scheduled_tokens max_num_active_seqs watermark prefill_schedule_interval
            prefix_cache_retention_interval prefix_match_unit kv_offloading_size kv_offloading_backend""",
    ),
    # How ranks talk.
    **_flags(
        switch="""dcp_q_replicate enable_hc_sp enable_batch_sharded_sampling enable_ep_weight_filter
            enable_dbo enable_shm_tensor_arena disable_nccl_for_dp_synchronization ray_workers_use_nsight
            enable_fault_tolerance""",
        value="""master_addr master_port distributed_timeout_seconds cpu_distributed_timeout_seconds
            dcp_kv_cache_interleave_size data_parallel_address data_parallel_rpc_port
            data_parallel_supervisor_port dp_supervisor_probe_interval_s dp_supervisor_probe_timeout_s
            dp_supervisor_probe_failure_threshold ubatch_size elastic_ep_max_dp_size dp_sync_interval
            dbo_decode_token_threshold dbo_prefill_token_threshold eplb_config expert_placement_strategy
            fault_tolerance_config""",
    ),
    # These tune vLLM's recurrent layers, or apply only to models and inputs that isoserve refuses anyway.
    **_flags(
        switch="""trust_request_mm_kwargs interleave_mm_strings skip_mm_profiling
            disable_chunked_mm_input enable_tower_connector_lora enable_flash_late_interaction
            enable_mamba_cache_stochastic_rounding enable_mamba_shared_prefix_checkpoint use_replayssm
            cohere_is_reasoning_model""",
        value="""media_io_kwargs video_pruning_rate video_pruning_method
            default_mm_loras max_lora_cls_labels mamba_backend mamba_ssu_algorithm mamba_cache_philox_rounds
            mamba_cache_dtype mamba_ssm_cache_dtype mamba_block_size mamba_cache_mode replayssm_buffer_len
            gdn_prefill_backend kda_prefill_backend kda_decode_backend sparse_indexer_topk_backend
            engram_config cohere_format""",
    ),
    # Diagnostics and the HTTP server's plumbing.
    **_flags(
        switch="""enable_log_deltas log_error_stack enable_offline_docs kv_cache_metrics cudagraph_metrics
            enable_layerwise_nvtx_tracing enable_mfu_metrics enable_logging_iteration_details
            jit_monitor_verbose aggregate_engine_logging""",
        value="""disable_access_log_for_endpoints h11_max_incomplete_event_size h11_max_header_count
            show_hidden_metrics_for_version kv_cache_metrics_sample jit_monitor_mode""",
    ),
    # vLLM has removed these, but scripts still pass them.
    **_flags(
        switch="disable_frontend_multiprocessing disable_mm_preprocessor_cache use_v2_block_manager",
        value="preemption_mode scheduler_delay_factor max_num_partial_prefills max_long_partial_prefills",
        values="cuda_graph_sizes",
    ),
}
NO_EFFECT = _NO_EFFECT | _RARE_NO_EFFECT


class Refusal(NamedTuple):
    """A flag that would mislead if it were ignored."""

    syntax: Syntax
    # The error gives this beside the flag: the missing feature, or what to use in its place.
    reason: str
    # Values that ask for what happens anyway.
    harmless: tuple[str, ...] = ()


def _refuse(reason: str, **names: str) -> dict[str, Refusal]:
    """A name may be followed by its harmless values, as in `runner=auto,generate`."""
    parts = [(entry.partition("="), syntax) for entry, syntax in _flags(**names).items()]
    return {name: Refusal(syntax, reason, tuple(values.split(","))) for (name, _, values), syntax in parts}


_REFUSED: dict[str, Refusal] = {
    **_refuse("use --tensor-parallel-size", value="pipeline_parallel_size=1 prefill_context_parallel_size=1"),
    **_refuse(
        "several machines need Ray", switch="headless", value="nnodes=1 kv_transfer_config kv_events_config"
    ),
    **_refuse("tools that run in the server", value="tool_server"),
    **_refuse("adapters have the model's dtype", value="lora_dtype=auto"),
    **_refuse("scales that depend on earlier requests", switch="calculate_kv_scales"),
    **_refuse("embeddings as prompts", switch="enable_prompt_embeds"),
    **_refuse(
        "plug-ins",
        values="logits_processors",
        value="""worker_cls=auto worker_extension_cls scheduler_cls middleware tool_parser_plugin
            reasoning_parser_plugin io_processor_plugin""",
    ),
    **_refuse("gRPC", switch="grpc"),
    **_refuse("watermarks", value="watermark_config"),
    **_refuse("tracing", value="otlp_traces_endpoint"),
}
_RARE_REFUSED: dict[str, Refusal] = {
    **_refuse(
        "several machines need Ray",
        switch="tokens_only",
        value="node_rank=0 ec_transfer_config ec_manager_config",
    ),
    **_refuse(
        "one server starts and balances all replicas",
        switch="""data_parallel_hybrid_lb data_parallel_external_lb data_parallel_multi_port_external_lb
            enable_elastic_ep""",
        value="data_parallel_rank data_parallel_start_rank=0 data_parallel_size_local",
    ),
    **_refuse("use --distributed-executor-backend", value="data_parallel_backend=mp"),
    **_refuse("use CUDA_VISIBLE_DEVICES", value="device_ids"),
    **_refuse("use --hf-overrides", value="hf_config_path"),
    **_refuse("use --tokenizer-revision; no other code runs", value="code_revision"),
    **_refuse("use --quantization", value="quantization_config"),
    **_refuse("use --reasoning-parser", value="reasoning_config"),
    **_refuse("use --log-level; logs go to standard error", value="logging_config log_config_file"),
    **_refuse("set strict on each tool", value="tool_strict_level=auto"),
    **_refuse("disabled thinking is off", value="anthropic_disabled_thinking_effort=auto,none"),
    **_refuse("a model keeps its window", switch="disable_sliding_window"),
    **_refuse("all layers cache in one type", values="kv_cache_dtype_skip_layers"),
    **_refuse("an adapter applies whole", values="lora_target_modules"),
    **_refuse("the fingerprint names the arithmetic", value="fingerprint_mode=full,hash fingerprint_value"),
    **_refuse("TLS uses Python's ciphers", value="ssl_ciphers"),
    **_refuse("certificates are read once", switch="enable_ssl_refresh"),
    **_refuse("the interval between comments is fixed", value="sse_keep_alive_interval=0"),
    **_refuse("replies are never logged", switch="enable_log_outputs"),
    **_refuse("the buckets are fixed", value="custom_histogram_buckets"),
    **_refuse(
        "read /metrics",
        switch="enable_per_request_metrics enable_server_load_tracking",
        value="per_request_spec_decode_metrics=none",
    ),
    **_refuse(
        "hooks for training",
        switch="enable_return_routed_experts return_sampling_mask enable_trace_replay",
        value="aux_output_config weight_transfer_config",
    ),
    **_refuse("embeddings", switch="enable_mm_embeds"),
    **_refuse("diffusion models", value="diffusion_config"),
    **_refuse("plug-ins", value="model_class_overrides"),
    **_refuse("gRPC", value="grpc_port"),
    **_refuse("tracing", value="profiler_config", values="collect_detailed_traces"),
}
REFUSED = _REFUSED | _RARE_REFUSED

# See `Flag.rare`.
RARE = {*_RARE_NO_EFFECT, *_RARE_REFUSED}
