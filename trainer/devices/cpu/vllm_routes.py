"""Lets vLLM's CPU runner report the chosen experts, by calling vLLM's own collector as its GPU runner does."""

from typing import Any

FEATURE = "routed-expert auxiliary outputs"


def install() -> None:
    from vllm.config import VllmConfig
    from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
    from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner as Runner

    unsupported = VllmConfig._get_standalone_cpu_model_runner_unsupported_features
    initialize, update, sample = Runner.initialize_kv_cache, Runner.update_requests, Runner.sample_tokens

    def initialize_kv_cache(runner: Any, kv_cache_config: Any, *arguments: Any, **options: Any) -> None:
        initialize(runner, kv_cache_config, *arguments, **options)
        if runner.vllm_config.aux_output_config.enabled:
            runner.routes = get_aux_output_connector(runner.model, runner.vllm_config)
            runner.routes.initialize_output_storage(kv_cache_config)

    def update_requests(runner: Any, scheduler_output: Any) -> None:
        update(runner, scheduler_output)
        if runner.routes:
            runner.routes.begin_step(scheduler_output.aux_output_connector_metadata)

    def sample_tokens(runner: Any, grammar_output: Any) -> Any:
        state = runner.execute_model_state
        pending = runner.routes.prepare_output(state.input_batch) if runner.routes and state else None
        output = sample(runner, grammar_output)
        if pending:
            sampled = [len(tokens) for tokens in output.sampled_token_ids]
            pending.enqueue_cpu_copy(sampled, [0] * len(sampled))
            output.aux_output_connector_output = pending.process_output()
        return output

    VllmConfig._get_standalone_cpu_model_runner_unsupported_features = lambda config: [
        feature for feature in unsupported(config) if feature != FEATURE
    ]
    Runner.routes = None
    Runner.initialize_kv_cache, Runner.update_requests = initialize_kv_cache, update_requests
    Runner.sample_tokens = sample_tokens
