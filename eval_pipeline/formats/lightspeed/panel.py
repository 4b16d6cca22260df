"""Builds the judge panel and the judgement cache settings from a system config."""

from collections import Counter
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from eval_pipeline.formats.documents import Document
from eval_pipeline.formats.lightspeed.environment import export_environment
from eval_pipeline.formats.lightspeed.fields import (
    conceal_settings,
    expand_path,
    resolve_certificate,
    validate_api_base,
)
from eval_pipeline.formats.lightspeed.judge_sections import Llm, Pool, PoolModel
from eval_pipeline.formats.lightspeed.metric_options import list_metric_aliases
from eval_pipeline.formats.lightspeed.system import SystemConfig, read_system
from eval_pipeline.model import Controls, Credential, Endpoint, InputError, Judge, Panel
from eval_pipeline.transport.chat_requests import TOKEN_LIMITS


def read_panel(system: Document) -> Panel:
    """Return the judges that `system` configures, if any, and export its `environment`.

    Raises:
        InputError: `system` is invalid.
    """
    config = read_system(system)
    export_environment(system, config)
    return build_panel(system, config)


def build_panel(document: Document, system: SystemConfig, default_llm: Llm | None = None) -> Panel:
    """Return the configured panel, or one of `default_llm` if no judge is configured.

    Raises:
        InputError: A judge is invalid, or `llm_pool` is ambiguous without `judge_panel`.
    """
    pool, panel, embedding = (
        system.llm_pool,
        system.judge_panel,
        _build_embedding_judge(document, system),
    )
    if pool and panel:
        judges = tuple(
            _number_duplicates(_build_pool_judge(document, pool, id) for id in panel.judges)
        )
        metrics = panel.enabled_metrics
        ids = (
            None
            if metrics is None
            else tuple(name for id in metrics for name in list_metric_aliases(id))
        )
        if len(judges) == 1 and "aggregation_strategy" not in panel.model_fields_set:
            # Every strategy agrees for one judge. Stored fingerprints have Panel's default.
            return Panel(judges, metrics=ids, embedding=embedding)
        return Panel(judges, panel.aggregation_strategy, ids, embedding)
    if pool and pool.models and not system.llm:
        if len(pool.models) > 1:
            message = f"has several models ({', '.join(pool.models)}); name some in judge_panel"
            raise InputError(document.format_error(["llm_pool"], message))
        return Panel((_build_pool_judge(document, pool, *pool.models),), embedding=embedding)
    llm = system.llm or default_llm
    return Panel((_build_primary_judge(document, llm),) if llm else (), embedding=embedding)


def apply_core_settings(controls: Controls, system: SystemConfig) -> Controls:
    """Return `controls` overridden by the `core` section and the legacy `cache_enabled` keys."""
    uses_pool = system.llm_pool and (system.judge_panel or not system.llm)
    judges = system.llm_pool.defaults if system.llm_pool and uses_pool else system.llm
    sections = system.core, judges, system.embedding
    is_cache_enabled = all(section.cache_enabled for section in sections if section)
    return replace(
        controls,
        concurrency=system.core.max_threads or controls.concurrency,
        reuse_judgements=is_cache_enabled,
        keep_judgements=is_cache_enabled,
    )


def _number_duplicates(judges: Iterable[Judge]) -> Iterator[Judge]:
    """Add a suffix to duplicate ids, so that a model that is listed twice votes twice."""
    counts: Counter[str] = Counter()
    for judge in judges:
        counts[judge.id] += 1
        yield (
            judge if counts[judge.id] == 1 else replace(judge, id=f"{judge.id} #{counts[judge.id]}")
        )


def _build_primary_judge(document: Document, llm: Llm) -> Judge:
    endpoint = Endpoint(
        "",
        llm.model,
        llm.timeout,
        llm.num_retries,
        verify_tls=llm.ssl_verify,
        ca_file=resolve_certificate(llm.ssl_cert_file, document, ["llm"]),
        has_default_token_limit="max_tokens" not in llm.model_fields_set,
    )
    parameters = {"temperature": llm.temperature, "max_completion_tokens": llm.max_tokens}
    return Judge("primary", llm.provider.lower(), llm.model, endpoint, parameters)


def _build_pool_judge(document: Document, pool: Pool, id: str) -> Judge:
    model, key_path = pool.models[id], ("llm_pool", "models", id)
    endpoint = Endpoint(
        validate_api_base(model.api_base, document, key_path) if model.api_base else "",
        model.model or id,
        model.timeout or pool.defaults.timeout,
        pool.defaults.num_retries,
        verify_tls=model.ssl_verify,
        ca_file=resolve_certificate(model.ssl_cert_file, document, key_path),
        credentials=_build_credentials(model),
        has_default_token_limit=not (
            "parameters" in pool.defaults.model_fields_set or model.parameters.keys() & TOKEN_LIMITS
        ),
    )
    # Providers reject a request that has both max_tokens and max_completion_tokens.
    superseded = {"max_completion_tokens": None} if model.parameters.get("max_tokens") else {}
    merged_parameters = pool.defaults.parameters | superseded | model.parameters
    parameters = {key: value for key, value in merged_parameters.items() if value is not None}
    concealed = conceal_settings(parameters, document, (*key_path, "parameters"))
    return Judge(id, model.provider.lower(), model.model or id, endpoint, concealed)


def _build_credentials(model: PoolModel) -> tuple[Credential, ...]:
    if model.api_key_path:
        return (Credential(file=expand_path(model.api_key_path)),)
    return (Credential(env=model.api_key_env),) if model.api_key_env else ()


def _build_embedding_judge(document: Document, system: SystemConfig) -> Judge:
    section = system.embedding
    parameters = conceal_settings(
        section.provider_kwargs or {}, document, ["embedding", "provider_kwargs"]
    )
    endpoint = Endpoint("", section.model, timeout=300.0)
    return Judge("embedding", section.provider, section.model, endpoint, parameters)
