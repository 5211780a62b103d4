"""Every part of vLLM that snug wraps, replaces or overrides, and every private name that it relies on.

The contract tests check these three tables against the installed vLLM, so that an upgrade fails by name. Each key is
"module:name", and each value is a list of names with spaces between them. releases.py adds what differs by release.
"""

from engine_ext.extend.releases import CALLABLES_BY_RELEASE, FIELDS_BY_RELEASE, nearest_release

_LOADER = "vllm.model_executor.model_loader:BaseModelLoader"
_RESPONSES = "vllm.entrypoints.openai.responses.serving:OpenAIServingResponses"
_PROCESSOR = "vllm.v1.engine.output_processor:OutputProcessor"
_CORE = "vllm.v1.engine.core:EngineCore"
_MOE = "vllm.model_executor.layers.fused_moe"
_COMPRESSED_MOE = "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe"
_WNA16 = f"{_COMPRESSED_MOE}.compressed_tensors_moe_wna16"
_MAMBA = "vllm.model_executor.layers.mamba"
_NIXL = "vllm.distributed.kv_transfer.kv_connector.v1.nixl"
_NIXL_CONNECTOR = f"{_NIXL}.connector:NixlPullConnector"
_NIXL_SCHEDULER = f"{_NIXL}.pull_scheduler:NixlPullConnectorScheduler"
_NIXL_WORKER = f"{_NIXL}.pull_worker:NixlPullConnectorWorker"

# Functions and methods, each with its parameters in order.
CALLABLES: dict[str, str] = {
    # Wrapped once, in wrappers.py.
    "vllm.config:VllmConfig.__post_init__": "self",
    "vllm.engine.arg_utils:AsyncEngineArgs.from_cli_args": "args",
    "vllm.v1.executor.abstract:Executor.get_class": "vllm_config",
    "vllm.v1.attention.selector:_cached_get_attn_backend": "backend attn_selector_config num_heads _run_kv_cache_dtype",
    "vllm.v1.metrics.loggers:StatLoggerManager.__init__": (
        "self vllm_config engine_idxs custom_stat_loggers enable_default_loggers aggregate_engine_logging client_count"
    ),
    f"{_LOADER}.load_model": "self vllm_config model_config prefix",
    f"{_LOADER}.reload_model": "self vllm_config model_config model is_checkpoint_format",
    f"{_CORE}.__init__": "self vllm_config executor_class collect_stats executor_fail_callback include_finished_set",
    f"{_CORE}._initialize_kv_caches": "self vllm_config",
    f"{_CORE}.preprocess_add_request": "self request",
    f"{_CORE}.add_lora": "self lora_request",
    f"{_CORE}.remove_lora": "self lora_id",
    # Missing tensors, which vLLM looks for only in an unquantized model.
    f"{_LOADER}.load_weights": "self model model_config",
    "vllm.model_executor.layers.fused_moe:RoutedExperts.weight_loader": (
        "self param loaded_weight weight_name shard_id expert_id return_success"
    ),
    "vllm.model_executor.layers.fused_moe:RoutedExperts._map_global_expert_id_to_local_expert_id": "self expert_id",
    "vllm.model_executor.layers.linear:StackedColumnParallelLinear.pop_missing_shards": "self",
    # A checkpoint's files.
    "vllm.model_executor.model_loader:RunaiModelStreamerLoader._prepare_weights": "self model_name_or_path revision",
    # Configuration.
    "vllm.config:ModelConfig._verify_quantization": "self",
    "vllm.config:SchedulerConfig.get_scheduler_cls": "self",
    # The fit.
    "vllm.v1.worker.lora_model_runner_mixin:LoRAModelRunnerMixin.maybe_dummy_run_with_lora": (
        "self lora_config num_scheduled_tokens num_sampled_tokens remove_lora num_active_loras mapping_type"
    ),
    # The self-check.
    "vllm.v1.executor.abstract:Executor.compile_or_warm_up_model": "self",
    "vllm.v1.worker.gpu_worker:Worker.shutdown": "self",
    f"{_MOE}:RoutedExperts._ensure_moe_quant_config_init": "self",
    f"{_MOE}.runner.moe_runner:MoERunner._sequence_parallel_context": "self",
    f"{_MOE}.runner.moe_runner:MoERunner._maybe_apply_routed_scale_to_output": "self shared_output fused_output",
    f"{_WNA16}:CompressedTensorsWNA16MoEMethod.process_weights_after_loading": "self layer",
    # INT4 experts.
    "vllm.model_executor.layers.quantization.online.moe_base:OnlineMoEMethodBase.quantize_weights": (
        "self layer quantize"
    ),
    "vllm.model_executor.layers.quantization.online.moe_base:OnlineMoEMethodBase._zero_padding": (
        "self layer w13_weight w2_weight"
    ),
    "vllm.model_executor.layers.quantization.online.int4:Int4PerGroup32OnlineMoEMethod._setup_kernel": "self layer",
    "vllm.model_executor.layers.fused_moe.oracle.int_wna16:select_wna16_moe_backend": (
        "config weight_key quant_config may_have_zp may_have_bias allow_tile_padding"
    ),
    "vllm.model_executor.layers.fused_moe:RoutedExperts._expert_routing_tables": "self",
    "vllm.model_executor.layers.fused_moe.oracle.base:make_moe_kernel": (
        "moe_quant_config moe_config experts_cls routing_tables prepare_finalize_kwargs experts_kwargs experts_log"
    ),
    "vllm.model_executor.layers.fused_moe.modular_kernel:FusedMoEExpertsModular.workspace_shapes": (
        "self M N K topk global_num_experts local_num_experts expert_tokens_meta activation"
    ),
    "vllm.model_executor.layers.fused_moe.modular_kernel:FusedMoEExpertsModular.apply": (
        "self output hidden_states w1 w2 topk_weights topk_ids activation global_num_experts expert_map a1q_scale "
        "a2_scale workspace13 workspace2 expert_tokens_meta apply_router_weight_on_input"
    ),
    "vllm.model_executor.layers.quantization.online.moe_base:OnlineMoEMethodBase.apply_monolithic": (
        "self layer x router_logits input_ids"
    ),
    "vllm.model_executor.model_loader.reload.meta:materialize_layer": "layer info",
    "vllm.model_executor.layers.fused_moe.oracle.int_wna16:WNA16MoEKernelOracle.try_backend": (
        "self backend kernel_classes activation_key backend_name"
    ),
    # The cache's default format, and the all-to-all that vLLM gives only to methods that it knows.
    "vllm.config.vllm:_one_sided_model_unsupported_reason": "model_config",
    "vllm.model_executor.layers.attention.mla_attention:_canonicalize_sparse_mla_kv_cache_dtype": (
        "attn_backend kv_cache_dtype"
    ),
    "vllm.model_executor.layers.attention.mla_attention:backend_supports_prefill_query_quantization.__wrapped__": "",
    "vllm.config:VllmConfig._get_quantization_config": "model_config load_config",
    "vllm.config:VllmConfig.try_verify_and_update_config": "self",
    # Cache scales. Several of vLLM's MLA backends write with k_scale and read without it.
    "vllm.model_executor.model_loader.base_loader:process_weights_after_loading": "model model_config target_device",
    "vllm.model_executor.layers.attention:Attention.process_weights_after_loading": "self",
    "vllm.model_executor.layers.attention:MLAAttention.process_weights_after_loading": "self",
    "vllm.lora.layers:MLAKVBProjWithLoRA.set_lora": "self index lora_a lora_b",
    "vllm.model_executor.model_loader.reload:record_metadata_for_reloading": "model",
    # Chats in --data.
    "vllm.renderers.online_renderer:OnlineRenderer.render_chat": "self request skip_mm_cache tok_params",
    "vllm.renderers.online_renderer:OnlineRenderer.preprocess_completion": (
        "self request prompt_input prompt_embeds skip_mm_cache tok_params"
    ),
    # Attention.
    "vllm.model_executor.layers.attention:Attention.forward": "self query key value output_shape output_dtype",
    "vllm.v1.attention.backends.triton_attn:TritonAttentionImpl.do_kv_cache_update": (
        "self layer key value kv_cache slot_mapping"
    ),
    "vllm.v1.attention.backend:AttentionBackend.supported_kv_cache_layouts": "",
    "vllm.v1.attention.backend:MLAAttentionImpl.do_kv_cache_update": (
        "self kv_c_normed k_pe kv_cache slot_mapping kv_cache_dtype k_scale skip_scale"
    ),
    "vllm.v1.attention.backend:MLAAttentionImpl.forward_mqa": "self q kv_c_and_k_pe_cache attn_metadata layer",
    # The 4-bit cache.
    "vllm.config.cache:register_kv_cache_dtype": "name",
    "vllm.v1.attention.backend:AttentionBackend.customize_spec": "spec",
    "vllm.v1.attention.backend:MLAAttentionImpl.reserve_workspace": "self",
    "vllm.model_executor.layers.attention.attention:get_attention_context": "layer_name",
    "vllm.model_executor.layers.attention_layer_base:AttentionLayerBase.get_kv_cache_config": "self vllm_config",
    # The guard, in the scheduler.
    "vllm.v1.core.sched.scheduler:Scheduler.schedule": "self throttle_prefills",
    "vllm.v1.core.sched.scheduler:Scheduler.update_from_output": "self scheduler_output model_runner_output",
    "vllm.v1.core.sched.scheduler:Scheduler.finish_requests": "self request_ids finished_status",
    "vllm.v1.core.sched.scheduler:Scheduler.make_stats": (
        "self spec_decoding_stats kv_connector_stats cudagraph_stats perf_stats ec_connector_stats"
    ),
    "vllm.v1.core.sched.scheduler:Scheduler._preempt_request": "self request timestamp drop_stale_output",
    "vllm.v1.core.sched.scheduler:Scheduler.has_requests": "self",
    "vllm.v1.core.sched.scheduler:Scheduler.set_pause_state": "self pause_state",
    "vllm.v1.core.sched.scheduler:Scheduler._free_request": "self request delay_free_blocks",
    "vllm.v1.core.sched.scheduler:Scheduler._update_from_kv_xfer_finished": "self kv_connector_output",
    "vllm.v1.core.sched.scheduler:Scheduler.reset_prefix_cache": "self reset_running_requests reset_connector",
    "vllm.v1.core.sched.scheduler:Scheduler._holds_kv_blocks": "request",
    "vllm.v1.core.sched.scheduler:Scheduler._refresh_queued_workload": "self request",
    "vllm.v1.core.kv_cache_manager:KVCacheManager.allocate_slots": (
        "self request num_new_tokens num_new_computed_tokens new_computed_blocks num_lookahead_tokens "
        "num_external_computed_tokens delay_cache_blocks num_encoder_tokens full_sequence_must_fit reserved_blocks "
        "has_scheduled_reqs skip_zeroing_group_ids"
    ),
    "vllm.v1.core.block_pool:BlockPool.touch": "self blocks",
    "vllm.v1.core.block_pool:BlockPool.free_blocks": "self ordered_blocks evict_first",
    "vllm.v1.core.block_pool:BlockPool.move_block_hashes": "self src_block dst_block",
    "vllm.v1.core.block_pool:BlockHashToBlockMap.pop": "self key block_id",
    "vllm.v1.core.block_pool:BlockPool.get_new_blocks": "self num_blocks",
    "vllm.v1.core.single_type_kv_cache_manager:SingleTypeKVCacheManager.add_local_computed_blocks": (
        "self request_id new_computed_blocks num_local_computed_tokens num_external_computed_tokens"
    ),
    "vllm.v1.core.single_type_kv_cache_manager:SingleTypeKVCacheManager.allocate_external_computed_blocks": (
        "self request_id num_local_computed_tokens num_external_computed_tokens "
        "record_for_zeroing num_tokens_main_model"
    ),
    "vllm.v1.core.single_type_kv_cache_manager:SingleTypeKVCacheManager._apply_cow": (
        "self request_id block_idx source_block cow_block"
    ),
    "vllm.v1.core.single_type_kv_cache_manager:SingleTypeKVCacheManager._remove_blocks_in_range": (
        "self request_id first_block last_block"
    ),
    "vllm.v1.core.single_type_kv_cache_manager:SingleTypeKVCacheManager.pop_blocks_for_free": "self request_id",
    "vllm.v1.core.sched.scheduler:Scheduler._emit_dropped_streaming_updates": "self outputs",
    # The guard, in the front ends, which would lose a stop.
    "vllm.v1.engine.output_processor:RequestState.make_request_output": (
        "self new_token_ids pooling_output finish_reason stop_reason kv_transfer_params ec_transfer_params error"
    ),
    f"{_PROCESSOR}.add_request": "self request prompt parent_req request_index queue",
    f"{_PROCESSOR}._finish_request": "self req_state",
    f"{_PROCESSOR}._update_stats_from_finished": "self req_state finish_reason iteration_stats",
    "vllm.v1.engine.utils:CoreEngineProcManager.__init__": (
        "self local_engine_count start_index local_start_index vllm_config local_client handshake_address "
        "executor_class collect_stats client_handshake_address tensor_queue"
    ),
    "vllm.v1.engine.utils:CoreEngineActorManager.__init__": (
        "self vllm_config addresses executor_class collect_stats placement_groups local_dp_ranks"
    ),
    "vllm.outputs:ScoringRequestOutput.from_base": "request_output",
    "vllm.entrypoints.pooling.pooling.io_processor:PluginWithIOProcessorPlugins.post_process_offline": "self ctx",
    "vllm.entrypoints.generate.beam_search.offline:BeamSearchOfflineMixin._beam_search_step": (
        "self instances_batch base_sampling_params eos_token_ids ignore_eos beam_width sort_beams_key "
        "structured_output_backend structured_output_key structured_output_bitmask"
    ),
    "vllm.entrypoints.generate.beam_search.offline:BeamSearchOfflineMixin._render_and_run_requests": (
        "self prompts params output_type lora_requests priorities use_tqdm"
    ),
    f"{_RESPONSES}.responses_stream_generator": (
        "self request sampling_params result_generator context model_name tokenizer request_metadata created_time"
    ),
    f"{_RESPONSES}.responses_background_stream_generator": "self response_id starting_after",
    f"{_RESPONSES}._run_background_request": "self request args kwargs",
    f"{_RESPONSES}._convert_generation_error_to_streaming_response": "self e",
    # The guard, in the executor and the workers.
    "vllm.v1.executor.multiproc_executor:MultiprocExecutor.collective_rpc": (
        "self method timeout args kwargs non_block unique_reply_rank kv_output_aggregator ec_output_aggregator"
    ),
    "vllm.v1.executor.multiproc_executor:WorkerProc.worker_busy_loop": "self",
    "vllm.v1.executor.multiproc_executor:WorkerProc.async_output_busy_loop": "self",
    "vllm.v1.worker.gpu_worker:Worker.init_device": "self",
    "vllm.v1.worker.gpu_worker:Worker.load_model": "self load_dummy_weights",
    "vllm.v1.worker.gpu_worker:Worker.initialize_from_config": "self kv_cache_config",
    "vllm.v1.worker.gpu_worker:Worker.compile_or_warm_up_model": "self",
    "vllm.v1.worker.gpu_worker:Worker.extend_kv_cache": "self num_blocks",
    "vllm.v1.worker.gpu_worker:Worker.execute_model": "self scheduler_output",
    "vllm.v1.worker.gpu_worker:Worker.sample_tokens": "self grammar_output",
    "vllm.v1.worker.gpu_worker:Worker.reload_weights": "self weights_iterator weights_path is_checkpoint_format",
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner.prepare_attn": "self input_batch",
    "vllm.v1.worker.cpu.standalone_model_runner:StandaloneCPUModelRunner.prepare_attn": "self input_batch",
    # The pools.
    "vllm.v1.core.sched.scheduler:Scheduler.add_request": "self request",
    "vllm.v1.worker.gpu_worker:Worker.determine_available_memory": "self",
    "vllm.model_executor.model_loader:DefaultModelLoader._prepare_weights": (
        "self model_name_or_path subfolder revision fall_back_to_pt allow_patterns_overrides"
    ),
    f"{_NIXL_CONNECTOR}.get_required_kvcache_layout": "vllm_config",
    f"{_NIXL_CONNECTOR}.register_kv_caches": "self kv_caches",
    f"{_NIXL_CONNECTOR}.set_host_xfer_buffer_ops": "self copy_operation",
    f"{_NIXL_CONNECTOR}.build_connector_worker_meta": "self",
    f"{_NIXL_SCHEDULER}.set_xfer_handshake_metadata": "self metadata",
    f"{_NIXL_SCHEDULER}.get_num_new_matched_tokens": "self request num_computed_tokens",
    f"{_NIXL_SCHEDULER}.update_state_after_alloc": "self request blocks num_external_tokens",
    f"{_NIXL_SCHEDULER}.build_connector_meta": "self scheduler_output",
    f"{_NIXL_SCHEDULER}.update_connector_output": "self connector_output",
    f"{_NIXL_SCHEDULER}.request_finished": "self request block_ids",
    f"{_NIXL_SCHEDULER}.get_exchange_clipped_blocks": "self block_ids clip_ssm",
    f"{_NIXL_SCHEDULER}._get_remote_prefill_token_count": "self request",
    f"{_NIXL_SCHEDULER}._num_prefill_backoff_tokens": "self num_prompt_tokens",
    f"{_NIXL_WORKER}.register_kv_caches": "self kv_caches",
    f"{_NIXL_WORKER}.get_transfer_results": "self",
    f"{_NIXL_WORKER}.start_load_kv": "self metadata",
    f"{_NIXL_WORKER}._handle_heartbeat": "self payload",
    f"{_NIXL_WORKER}._compat_backend_name": "self",
    f"{_NIXL_WORKER}._sync_block_size_with_kernel": "self",
    f"{_NIXL_WORKER}._nixl_handshake": (
        "self host port remote_tp_size expected_engine_id remote_dcp_size remote_pp_size notif_agents_only"
    ),
    # Replaced in a CPU worker, in cpu/layers/dense.py.
    f"{_MOE}.router.cpu_router:_softmax_topk": "router_logits top_k renormalize",
    "vllm.model_executor.layers.utils:dispatch_cpu_unquantized_gemm": "layer remove_weight",
    "vllm.model_executor.layers.vocab_parallel_embedding:dispatch_cpu_unquantized_gemm": "layer remove_weight",
    "vllm.model_executor.layers.rotary_embedding.base:RotaryEmbedding.forward_cpu": "self positions query key",
    "vllm.model_executor.layers.layernorm:RMSNorm.forward_native": "self x residual",
    # Replaced in a CPU worker, in cpu/layers/indexer.py.
    "vllm.model_executor.layers.sparse_attn_indexer:SparseAttnIndexer.forward_native": (
        "self hidden_states q_quant k weights"
    ),
    "vllm.model_executor.models.deepseek_v2:DeepseekV32IndexerCache.get_attn_backend": "self",
    "vllm.model_executor.models.deepseek_v2:DeepseekV2Model.forward": (
        "self input_ids positions intermediate_tensors inputs_embeds"
    ),
    "vllm.model_executor.models.utils:pp_topk_buffers": "config topk_indices_buffer topk_layers",
    # Overridden in a CPU worker, in cpu/layers/hybrids.py, kimi_linear.py, glm_flash.py and mxfp4.py.
    f"{_MAMBA}.mamba_mixer2:MambaMixer2.conv_ssm_forward": "self projected_states output",
    f"{_MAMBA}.ops.cpu.gdn_attention:cpu_gdn_attention_core": "mixed_qkv b a core_attn_out layer_name",
    f"{_MAMBA}.gdn.kimi_gdn_linear_attn:KimiGatedDeltaNetAttention._forward": "self mixed_qkv g1 g2 beta core_attn_out",
    "vllm.models.glm5next.common.kda:Glm5NextLinearAttention._forward": "self qkv_proj_states g1 beta core_attn_out g2",
    "vllm.model_executor.layers.quantization.mxfp4:GptOssMxfp4Config._make_moe_method": "self moe",
    # Quantized checkpoints.
    "vllm.model_executor.layers.quantization.online.requantization:skip_checkpoint_backend_selection": "",
    "vllm.model_executor.layers.quantization.online.moe_base:OnlineMoEMethodBase.set_requantization_source": (
        "self source_method"
    ),
    "vllm.model_executor.layers.quantization.base_config:QuantizationConfig.get_cache_scale_mapper": "",
}
CALLABLES |= CALLABLES_BY_RELEASE[nearest_release()]

# Every field of what passes between the scheduler, the workers and the front end. A new one may name blocks that a step
# writes, which the guard must know, or describe a batch of outputs, which a stop must keep in step.
FIELDS: dict[str, str] = {
    "vllm.v1.core.sched.output:SchedulerOutput": (
        "scheduled_new_reqs scheduled_cached_reqs num_scheduled_tokens total_num_scheduled_tokens "
        "scheduled_spec_decode_tokens scheduled_encoder_inputs finished_req_ids free_encoder_mm_hashes "
        "encoder_input_updates iteration_details preempted_req_ids has_structured_output_requests "
        "has_structured_output_spec_decode pending_structured_output_tokens kv_connector_metadata "
        "has_sync_kv_loads has_pending_kv_transfers aux_output_connector_metadata ec_connector_metadata "
        "new_block_ids_to_zero kv_cache_block_copies kv_connector_block_state num_spec_tokens_to_schedule "
        "skip_drafts encoder_cache_events encoder_cache_epoch"
    ),
    "vllm.v1.core.sched.output:NewRequestData": (
        "req_id prompt_token_ids mm_features sampling_params pooling_params block_ids num_computed_tokens "
        "lora_request prefill_token_ids prompt_embeds prompt_is_token_ids replay_start"
    ),
    "vllm.v1.core.sched.output:CachedRequestData": (
        "req_ids new_token_ids new_block_ids num_computed_tokens num_output_tokens"
    ),
    "vllm.v1.outputs:ModelRunnerOutput": (
        "req_ids sampled_token_ids logprobs prompt_logprobs_dict prompt_token_id_logprobs_dict pooler_output "
        "kv_connector_output ec_connector_output num_nans_in_logits cudagraph_stats num_drafted_tokens_per_req "
        "num_verified_tokens_per_req aux_output_connector_output sampling_masks iteration_records"
    ),
    "vllm.v1.engine:EngineCoreOutputs": (
        "engine_index outputs scheduler_stats timestamp utility_output finished_requests wave_complete start_wave "
        "weight_version"
    ),
    "vllm.v1.engine:EngineCoreOutput": (
        "request_id new_token_ids new_prompt_logprobs_tensors pooling_output finish_reason stop_reason events "
        "kv_transfer_params ec_transfer_params trace_headers prefill_stats routed_experts num_nans_in_logits "
        "mm_cache_miss_hashes new_sampling_mask spec_decode_metrics prompt_token_id_logprobs error watermarking"
    ),
}
for _message, _more_fields in FIELDS_BY_RELEASE[nearest_release()].items():
    FIELDS[_message] += f" {_more_fields}"

# Attributes that exist only on instances, under the definition whose source sets or reads them.
ATTRIBUTES: dict[str, str] = {
    "vllm.model_executor.layers.attention.attention:set_default_quant_scales": (
        "_q_scale _k_scale _v_scale _q_scale_float _k_scale_float _v_scale_float _k_scale_cpu _v_scale_cpu"
    ),
    "vllm.model_executor.layers.attention:Attention": "has_sink kv_cache_update_bypass kv_sharing_target_layer_name",
    "vllm.v1.attention.backend:AttentionMetadataBuilder": "_cudagraph_support supports_draft_decode_metadata_update",
    "vllm.model_executor.model_loader.reload.layerwise": "_already_called_process_weights_after_loading loaded_weights",
    "vllm.model_executor.layers.quantization.online.int4": "weight_format wna16_backend experts_cls supports_eplb",
    "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_wna16": (
        "num_bits group_size"
    ),
    "vllm.model_executor.layers.linear": "quant_method weight_loader",
    "vllm.model_executor.layers.fused_moe.fused_moe_modular_method:FusedMoEModularMethod": "old_quant_method",
    "vllm.model_executor.layers.utils:cpu_unquantized_gemm": "cpu_linear",
    "vllm.model_executor.models.deepseek_v2": "per_token_group_quant_fp8 model_cls is_v32",
    "vllm.models.glm5next.common.attention": "fwht128_quant_fp8 Glm5NextIndexerCache Glm5NextTailCache",
    "vllm.model_executor.models.llama4": "permute_qk_weight_for_rotary",
    "vllm.model_executor.layers.quantization.fp8:Fp8MoEMethod": "scale_block_size",
    "vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin": "_lora_context",
    "vllm.config:ModelConfig": "is_submodel_config original_max_model_len model_arch_config",
    "vllm.v1.core.sched.scheduler:Scheduler": "defer_block_free _pause_state failed_recving_kv_req_ids",
    "vllm.model_executor.model_loader.default_loader": "_CONFIG_BUILT_PARAMS enable_weights_track",
    _RESPONSES: "response_store response_store_lock",
    "vllm.entrypoints.generate.api_router": "openai_serving_responses",
    "vllm.entrypoints.launchers.render.app_state": "init_render_app_state online_renderer",
    _CORE: "request_block_hasher",
    "vllm.v1.engine:EngineCoreRequest": "block_hashes cache_salt",
    "vllm.v1.request:Request": "prefix_cache_hit_limit drop_stale_output num_in_flight_tokens",
    "vllm.v1.metrics.stats:SchedulerStats": "num_kv_fetch_reqs_by_stage",
    "vllm.v1.metrics.loggers:StatLoggerManager": "stat_loggers engine_indexes",
    "vllm.v1.simple_kv_offload.metadata": "store_gpu_blocks store_cpu_blocks load_gpu_blocks load_cpu_blocks",
    "vllm.distributed.kv_transfer.kv_connector.v1.multi_connector:MultiConnector": "_connectors",
    "vllm.distributed.kv_transfer.kv_connector.v1.base:KVConnectorBase_V1": "_kv_transfer_config",
    "vllm.distributed.kv_transfer.kv_connector.v1.offloading.scheduler": "blocks_per_chunk",
    "vllm.distributed.kv_transfer.kv_connector.v1.offloading.worker": (
        "_is_store_writer load_jobs store_jobs jobs_to_flush src_spec dst_spec"
    ),
    "vllm.v1.kv_offload.base:GPULoadStoreSpec": "group_sizes block_indices",
    "vllm.v1.executor.multiproc_executor:WorkerProc": "use_async_scheduling async_output_queue",
    "vllm.v1.engine.async_llm:AsyncLLM": "output_processor",
    "vllm.v1.engine.llm_engine:LLMEngine": "output_processor",
    "vllm.config.compilation:PassConfig": "fuse_rope_kvcache_cat_mla",
    "vllm.v1.worker.gpu.spec_decode.speculator_config": "projects_context_kv",
    "vllm.model_executor.layers.attention_layer_base": "is_draft_layer",
    "vllm.v1.core.block_pool:BlockPool": "cached_block_hash_to_block hash_block_size",
    "vllm.v1.core.single_type_kv_cache_manager": (
        "req_to_blocks sliding_window attention_chunk_size num_speculative_blocks"
    ),
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner": (
        "block_tables req_states kv_cache_config kv_caches max_num_reqs"
    ),
    f"{_NIXL}.base_scheduler": (
        "_handshake_data _heartbeat_interval _kv_lease_duration _kv_cache_manager side_channel_host side_channel_port"
    ),
    f"{_NIXL}.base_worker": (
        "_recving_metadata _reqs_to_send _logical_num_blocks _layer_specs compat_hash enforce_compat_hash"
    ),
    f"{_NIXL_SCHEDULER}._nixl_handshake_listener": "encoded_data target_pp_rank target_tp_rank",
    "vllm.v1.attention.backends.flash_attn:FlashAttentionImpl": "scale sinks logits_soft_cap",
    "vllm.v1.attention.backends.triton_attn:TritonAttentionImpl": "scale sinks logits_soft_cap",
    "nixl._api": "nixlBind nixlAgent pthrDelay",
    "vllm.forward_context:ForwardContext": "is_padding attn_metadata",
    "vllm.config:ParallelConfig": "assigned_physical_gpu_ids",
    "vllm.model_executor.layers.layernorm:RMSNorm": "variance_size_override",
    "vllm.v1.worker.cpu.standalone_model_runner": "jit_warmup_registry _dummy_run",
    "vllm.v1.worker.gpu.block_table:BlockTables": "input_block_tables",
    "vllm.v1.worker.gpu.states:RequestState": "req_id_to_index all_token_ids",
    "vllm.v1.worker.gpu.input_batch:InputBatch": "req_ids idx_mapping query_start_loc seq_lens input_ids",
}
