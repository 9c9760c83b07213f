"""What models.json and auth.json hold. None stands for a key that is left out."""

from __future__ import annotations

from typing import Any, TypeVar

import attrs
from attrs import Factory, evolve, frozen

T = TypeVar("T")


@frozen(kw_only=True)
class Compat:
    """The ways in which a server departs from its protocol."""

    allow_empty_signature: bool | None = None
    cache_control_format: str | None = None
    chat_template_args: dict[str, Any] = Factory(dict)
    chat_template_kwargs: dict[str, Any] = Factory(dict)
    force_adaptive_thinking: bool | None = None
    max_tokens_field: str | None = None
    open_router_routing: dict[str, Any] = Factory(dict)
    reasoning_effort_map: dict[str, Any] = Factory(dict)  # thinkingLevelMap's older name
    requires_assistant_after_tool_result: bool | None = None
    requires_mistral_tool_ids: bool | None = None
    requires_non_null_assistant_content: bool | None = None
    requires_reasoning_content_on_assistant_messages: bool | None = None
    requires_thinking_as_text: bool | None = None
    requires_tool_result_name: bool | None = None
    supports_developer_role: bool | None = None
    supports_eager_tool_input_streaming: bool | None = None
    supports_finish_reason: bool | None = None
    supports_max_output_tokens: bool | None = None
    supports_pdf: bool | None = None
    supports_reasoning_effort: bool | None = None
    supports_store: bool | None = None
    supports_strict_mode: bool | None = None
    supports_usage_in_streaming: bool | None = None
    thinking_format: str | None = None
    vercel_gateway_routing: dict[str, Any] = Factory(dict)
    vllm_priority: Any = None


@frozen(kw_only=True)
class Rates:
    input: float | None = None
    output: float | None = None
    cache_read: float | None = None
    cache_write: float | None = None


@frozen(kw_only=True)
class Tier(Rates):
    input_tokens_above: int


@frozen(kw_only=True)
class Cost(Rates):
    tiers: list[Tier] | None = None


@frozen(kw_only=True, repr=False)
class ModelFields:
    name: str | None = None
    api: str | None = None
    base_url: str | None = None
    reasoning: bool | None = None
    input: list[str] | None = None
    context_window: int | None = None
    max_tokens: int | None = None
    cost: Cost = Cost()
    headers: dict[str, str] = Factory(dict)
    compat: Compat = Compat()
    thinking_level_map: dict[str, Any] = Factory(dict)
    sampling_params: dict[str, Any] = Factory(dict)


@frozen(kw_only=True, repr=False)
class ModelEntry(ModelFields):
    id: str
    type: str = "chat"  # pi also lists classifiers and image models


@frozen(kw_only=True, repr=False)
class ProviderEntry:
    api: str | None = None
    base_url: str | None = None
    api_key: str | None = None
    auth_header: bool = False
    headers: dict[str, str] = Factory(dict)
    compat: Compat = Compat()
    models: list[ModelEntry] = Factory(list)
    model_overrides: dict[str, ModelFields] = Factory(dict)


@frozen(kw_only=True)
class ModelsFile:
    providers: dict[str, ProviderEntry] = Factory(dict)


@frozen(kw_only=True, repr=False)
class Login:
    """An entry of auth.json."""

    type: str = "api_key"
    key: str | None = None
    env: dict[str, str] = Factory(dict)


def overlay(under: T, over: T) -> T:
    """Whatever `over` sets wins. Records and mappings are merged key by key."""
    kind: Any = type(under)
    if isinstance(under, dict) and isinstance(over, dict):
        return under | over  # type: ignore[return-value]
    if not attrs.has(kind):
        return under if over is None else over
    names = attrs.fields_dict(kind)
    return evolve(under, **{n: overlay(getattr(under, n), getattr(over, n)) for n in names})  # type: ignore[misc]
